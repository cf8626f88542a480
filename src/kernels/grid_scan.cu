// The parameter gradient of a small batch, for levels of any size, in one launch.
//
// A block owns one slice of one level. It goes through all samples and keeps the corners that fall
// into its slice. Launches cost more than such batches do, so the first blocks do reduce_gradient's
// work instead.
#include "fusefield/grids/contributions.cuh"
#include "fusefield/grids/slice.cuh"
#include "reduce_gradient.cu"

namespace fusefield {

template <typename Grid, typename Real, typename Slice, typename Sink, typename Reduce>
struct GridScan {
  static constexpr int min_blocks = 1;
  static constexpr int F = Grid::n_features;
  using Samples = Contributions<Grid, Real>;
  using Level = typename Grid::Level;
  using Corners = typename Samples::Corners;
  using TableSums = typename Slice::TableSums;

  struct Job {
    Level level;
    int first_block;
    u32 slice_entries;
  };

  struct Args {
    GradientSource source;
    Job jobs[max_levels_per_launch];
    typename Reduce::Args reduce;
  };

  DEVICE static void run(const Args& args) {
    if (blockIdx.x < args.jobs[0].first_block) return Reduce::run(args.reduce);
    const int index = &job_of_block(args.jobs) - args.jobs;
    const Job job = args.jobs[index];
    const u32 first_entry = (blockIdx.x - job.first_block) * job.slice_entries;
    const GradientSource& source = args.source;
    const int n = source.n_samples_for(index);
    const auto verdicts = Sink::verdicts(args.reduce.sink);

    u32 largest = 0;
#pragma unroll 4
    for (int i = threadIdx.x; TableSums::n_passes == 1 && i < n; i += blockDim.x) {
      const auto position = Samples::position(source, i);
#pragma unroll
      for (int f = 0; f < F; ++f) {
        const Real upstream = Samples::upstream(source, job.level, f, i);
        largest = greater(largest, Samples::bound(job.level, position, upstream));
      }
    }
    const Slice slice;
    const int exponent = exponent_of(slice.begin(largest));
    if (!Sink::admits(verdicts)) return;
    const float scale = power_of_two(TableSums::scale_exponent(exponent));
    for_each_pass<TableSums>(
        [&](int pass) { add_all(slice, source, job, n, first_entry, scale, pass); });
    slice.template drain<Sink>(args.reduce.sink, job.level, first_entry, job.slice_entries,
                               exponent);
  }

  DEVICE static void add_all(const Slice& slice, const GradientSource& source, const Job& job,
                             int n, u32 first_entry, float scale, int pass) {
    const int last = last_of(source.n_samples);
    auto next = Samples::position(source, lesser<int>(threadIdx.x, last));
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      const auto cell = Samples::locate(job.level, next, Samples::seed(source), i);
      next = Samples::position(source, lesser<int>(i + blockDim.x, last));
      Real values[F];
#pragma unroll
      for (int f = 0; f < F; ++f) values[f] = Samples::upstream(source, job.level, f, i) * scale;
#pragma unroll 2
      for (int part = 0; part < Corners::n_sides * Corners::n_groups; ++part) {
        const int side = part % Corners::n_sides, group = part / Corners::n_sides;
        const auto entries = Grid::template entries<Corners>(job.level, cell, side, group);
#pragma unroll
        for (int k = 0; k < Corners::group_size; ++k) {
          if (entries[k] - first_entry >= job.slice_entries) continue;
          const int corner = group * Corners::group_size + k;
          u32 indices[F];
          typename TableSums::Term terms[F];
#pragma unroll
          for (int f = 0; f < F; ++f) {
            indices[f] = Slice::index(entries[k] - first_entry, f);
            terms[f] = TableSums::term(Samples::term(cell, side, corner, values[f]));
          }
          slice.sums.add(indices, terms, pass);
        }
      }
    }
  }
};

}  // namespace fusefield
