// Second half of the parameter gradient of large levels: sums grid_bin's records.
//
// A block owns one slice (blockIdx.x) of one level (blockIdx.y). Eight lanes at a time read what a
// source has for its bin. The finished sums go from shared memory to the sink, so with an optimizer
// as the sink the gradient never exists in global memory.
#include "fusefield/gradient_sinks.cuh"
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/grids/records.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Tables start and end at multiples of `Alignment` parameters.
template <typename T, int F, int Alignment, int MaxSliceEntries, typename Sink, int MinBlocks,
          int Prefetch>
struct GridAccumulate {
  static constexpr int min_blocks = MinBlocks;
  using Item = Record<T, F>;
  static constexpr int team_size = 8;
  static constexpr int loads_in_flight = greater(1, 10 / Item::n_words);

  struct Args {
    i64 n_samples;
    RecordStore store;
    int samples_per_source;
    int records_per_source;
    typename Sink::Args sink;
    BinnedLevel jobs[max_levels_per_launch];
  };

  struct Run {
    int begin, end, exponent;
  };

  DEVICE static void run(const Args& args) {
    const BinnedLevel job = args.jobs[blockIdx.y];
    if (blockIdx.x > (job.level.n_entries - 1) >> job.slice_bits) return;
    const u32 first_entry = blockIdx.x << job.slice_bits;
    const int n_sources = ceil_div(int(args.n_samples), args.samples_per_source);
    const u16* starts = args.store.starts_of(blockIdx.y, first_entry >> job.bin_bits);
    const int* exponents = args.store.exponents_of(blockIdx.y);
    const auto run_of = [&](int source) {
      if (source >= n_sources) return Run{};
      return Run{starts[source], starts[source + args.store.max_sources], exponents[source]};
    };
    const int team = threadIdx.x / team_size, n_teams = blockDim.x / team_size;
    Run next = run_of(team);
    const u32 n_params = lesser(job.level.n_entries - first_entry, 1u << job.slice_bits) * F;
    const i64 first_param = job.level.first_param + i64(first_entry) * F;
    const auto prefetch = [&] {
      if (Prefetch % 2) {
        if (32 * threadIdx.x < n_params)
          Sink::for_each_input(args.sink, first_param + 32 * threadIdx.x,
                               [](const void* address, int) { prefetch_to_l2(address); });
      } else if (threadIdx.x == 0) {
        Sink::for_each_input(args.sink, first_param, [&](const void* address, int size) {
          prefetch_range_to_l2(address, n_params * size);
        });
      }
    };
    if (Prefetch == 1 || Prefetch == 2) prefetch();

    u32 largest = 0;
    for (int source = threadIdx.x; source < n_sources; source += blockDim.x) {
      largest = greater<u32>(largest, exponents[source] + 127);
    }
    const ExactSums sums(shared_memory<int>() + 32, MaxSliceEntries * F);
    sums.clear();
    const int exponent = int(block_max(largest, shared_memory<u32>())) - 127;

    for (int source = team; source < n_sources; source += n_teams) {
      const Run run = next;
      if ((Prefetch == 3 || Prefetch == 4) && source == team + 2 * n_teams) prefetch();
      next = run_of(source + n_teams);
      const Item* records =
          reinterpret_cast<const Item*>(args.store.records) +
          (i64(blockIdx.y) * args.store.max_sources + source) * args.records_per_source;
      const float scale =
          power_of_two(ExactSums::scale_exponent(exponent) - Item::scale_exponent(run.exponent));
      for (int r = run.begin + threadIdx.x % team_size; r < run.end;
           r += team_size * loads_in_flight) {
        Item loaded[loads_in_flight];
#pragma unroll
        for (int k = 0; k < loads_in_flight; ++k) {
          if (r + k * team_size < run.end) loaded[k] = records[r + k * team_size];
        }
#pragma unroll
        for (int k = 0; k < loads_in_flight; ++k) {
          if (r + k * team_size < run.end) add(sums, loaded[k], job, first_entry, scale);
        }
      }
    }
    __syncthreads();

    const float unit = ExactSums::unit(exponent);
    for (u32 p = Alignment * threadIdx.x; p < n_params; p += Alignment * blockDim.x) {
      Vector<float, Alignment> gradient;
#pragma unroll
      for (u32 k = 0; k < Alignment; ++k) {
        gradient[k] = sums.total((p + k) % F * MaxSliceEntries + (p + k) / F) * unit;
      }
      Sink::take(args.sink, first_param + p, gradient, false);
    }
  }

  DEVICE static void add(const ExactSums& sums, const Item& record, const BinnedLevel& job,
                         u32 first_entry, float scale) {
    const u32 first = record.first(job.bin_bits) - (first_entry & ((1 << job.bin_bits) - 1));
    if (first >> job.slice_bits) return;  // another slice of this bin
    const u32 second = first ^ record.difference(job.bin_bits);
    const float upper = record.share_steps(job.bin_bits) * Item::share_step(job.bin_bits) * scale;
    const Vector<float, F> values = record.values();
    u32 indices[2 * F];
    float terms[2 * F];
#pragma unroll
    for (int f = 0; f < F; ++f) {
      indices[f] = f * MaxSliceEntries + first;
      terms[f] = values[f] * (scale - upper);
      indices[F + f] = f * MaxSliceEntries + second;
      terms[F + f] = values[f] * upper;
    }
    sums.add(indices, terms);
  }
};

}  // namespace fusefield
