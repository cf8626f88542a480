// The parameter gradient of a small batch, for levels of any size, in one launch.
//
// A block owns one slice of one level. It goes through all samples and keeps the corners that fall
// into its slice. Launches cost more than such batches do, so the first blocks do reduce_gradient's
// work instead.
#include "fusefield/grids/slice.cuh"
#include "reduce_gradient.cu"

namespace fusefield {

template <typename Grid, typename Slice, typename Sink, typename Reduce>
struct GridScan {
  static constexpr int min_blocks = 1;
  static constexpr int F = Grid::n_features;
  using Corners = typename Grid::Writes;

  struct Job {
    Level level;
    int first_block;
    u32 slice_entries;
  };

  struct Args {
    const float* x;
    const float* upstream;
    i64 n_samples;
    i64 seed;
    int stride;
    Job jobs[max_levels_per_launch];
    typename Reduce::Args reduce;
  };

  DEVICE static void run(const Args& args) {
    if (blockIdx.x < args.jobs[0].first_block) return Reduce::run(args.reduce);
    const Job job = job_of_block(args.jobs);
    const u32 first_entry = (blockIdx.x - job.first_block) * job.slice_entries;
    const float* upstream = args.upstream + job.level.first_upstream_plane * args.stride;
    const int n = args.n_samples;

    u32 largest = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
#pragma unroll
      for (int f = 0; f < F; ++f) {
        largest = greater(largest, magnitude_bits(upstream[f * args.stride + i]));
      }
    }
    const Slice slice;
    const int exponent = exponent_of(slice.begin(largest));
    const float scale = power_of_two(ExactSums::scale_exponent(exponent));

    auto next = Grid::position(args.x, lesser<int>(threadIdx.x, n - 1));
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      const auto cell = Grid::locate_for_writing(job.level, next, args.seed, i);
      next = Grid::position(args.x, lesser<int>(i + blockDim.x, n - 1));
      float values[F];
#pragma unroll
      for (int f = 0; f < F; ++f) values[f] = upstream[f * args.stride + i] * scale;
#pragma unroll 2
      for (int part = 0; part < Corners::n_sides * Corners::n_groups; ++part) {
        const int side = part % Corners::n_sides, group = part / Corners::n_sides;
        const auto entries = Grid::template entries<Corners>(job.level, cell, side, group);
#pragma unroll
        for (int k = 0; k < Corners::group_size; ++k) {
          if (entries[k] - first_entry >= job.slice_entries) continue;
          const float weight = Corners::weight(cell, side, group * Corners::group_size + k);
          u32 indices[F];
          int terms[F];
#pragma unroll
          for (int f = 0; f < F; ++f) {
            indices[f] = Slice::index(entries[k] - first_entry, f);
            terms[f] = __float2int_rn(weight * values[f]);
          }
          slice.sums.add(indices, terms);
        }
      }
    }
    slice.template drain<Sink>(args.reduce.sink, job.level, first_entry, job.slice_entries,
                               exponent);
  }
};

}  // namespace fusefield
