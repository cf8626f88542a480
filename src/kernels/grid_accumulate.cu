// Second half of the parameter gradient of large levels: sums grid_bin's records.
//
// A block owns one slice (blockIdx.x) of one level (blockIdx.y). Eight lanes at a time read what a
// source has for its bin.
#include "fusefield/grids/records.cuh"
#include "fusefield/grids/slice.cuh"

namespace fusefield {

template <typename T, int F, typename Slice, typename Sink, int MinBlocks, int InFlight>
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

    u32 largest = 0;
    for (int source = threadIdx.x; source < n_sources; source += blockDim.x) {
      largest = greater<u32>(largest, exponents[source] + 127);
    }
    const Slice slice;
    const int exponent = int(slice.begin(largest)) - 127;

    for (int source = team; source < n_sources; source += n_teams) {
      const Run run = next;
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
        if (run.end - r > 256 && all_in_one_place(loaded, job)) {
          add<loads_in_flight>(slice, loaded, job, first_entry, scale);
          continue;
        }
#pragma unroll
        for (int k = 0; k < loads_in_flight; ++k) {
          if (r + k * team_size < run.end) add<1>(slice, loaded + k, job, first_entry, scale);
        }
      }
    }
    slice.template drain<Sink, InFlight>(args.sink, job.level, first_entry, 1u << job.slice_bits,
                                         exponent);
  }

  // Samples that crowd into one cell make long runs, whose atomics would all wait for each other.
  DEVICE static bool all_in_one_place(const Item* records, const BinnedLevel& job) {
    bool same = true;
#pragma unroll
    for (int k = 1; k < loads_in_flight; ++k) {
      same &= records[k].first(job.bin_bits) == records[0].first(job.bin_bits) &&
              records[k].difference(job.bin_bits) == records[0].difference(job.bin_bits);
    }
    return same;
  }

  // Adds N records for the same two entries.
  template <int N>
  DEVICE static void add(const Slice& slice, const Item* records, const BinnedLevel& job,
                         u32 first_entry, float scale) {
    const u32 first = records->first(job.bin_bits) - (first_entry & ((1 << job.bin_bits) - 1));
    if (first >> job.slice_bits) return;  // another slice of this bin
    const u32 second = first ^ records->difference(job.bin_bits);
    u32 indices[2 * F];
    int terms[2 * F] = {};
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const float upper =
          __fmul_rn(records[k].share_steps(job.bin_bits), Item::share_step(job.bin_bits) * scale);
      const Vector<float, F> values = records[k].values();
#pragma unroll
      for (int f = 0; f < F; ++f) {
        indices[f] = Slice::index(first, f);
        terms[f] += __float2int_rn(values[f] * (scale - upper));
        indices[F + f] = Slice::index(second, f);
        terms[F + f] += __float2int_rn(values[f] * upper);
      }
    }
    slice.sums.add(indices, terms);
  }
};

}  // namespace fusefield
