// Second half of the parameter gradient of large levels: sums grid_bin's records.
//
// A block owns one slice (blockIdx.x) of one level (blockIdx.y). Eight lanes at a time read what a
// source has for its bin.
#include "fusefield/grids/records.cuh"
#include "fusefield/grids/slice.cuh"

namespace fusefield {

template <typename T, int F, typename Real, typename Slice, typename Sink>
struct GridAccumulate {
  static constexpr int min_blocks = 2;  // more would leave too little L1 cache for loads in flight
  using Item = Record<T, F, Real>;
  using TableSums = typename Slice::TableSums;
  static constexpr int team_size = 8;
  static constexpr int loads_in_flight = greater(1, 10 / Item::n_words);
  // Eight features leave no register to count records. Only an optimizer's loads repay the spill.
  static constexpr bool prefetches = F <= 4 || !is_same<Sink, StoreGradient>;
  // Nor to hold terms. Floats must not be joined, because records come in any order.
  static constexpr bool joins_terms = F <= 4 && is_same<typename TableSums::Term, int>;

  struct Args {
    SampleCount n_samples;
    RecordStore store;
    int samples_per_source;
    int records_per_source;
    ActiveLevels active;
    typename Sink::Args sink;
    BinnedLevel<Level> jobs[max_levels_per_launch];
  };

  struct Run {
    int begin, end, exponent;
  };

  // A record as terms: the features of the first entry, then those of the second.
  struct Terms {
    u32 first, second;
    typename TableSums::Term values[2 * F];

    DEVICE void add_to(const Slice& slice, int pass = 0) const {
      u32 indices[2 * F];
#pragma unroll
      for (int v = 0; v < 2 * F; ++v) indices[v] = Slice::index(v < F ? first : second, v % F);
      slice.sums.add(indices, values, pass);
    }
  };

  DEVICE static void run(const Args& args) {
    const auto job = args.jobs[blockIdx.y];
    if (blockIdx.x > (job.level.n_entries - 1) >> job.slice_bits) return;
    const u32 first_entry = blockIdx.x << job.slice_bits;
    const u32 first_in_bin = first_entry & ((1 << job.bin_bits) - 1);
    const int n_samples = args.active.include(blockIdx.y) ? args.n_samples : 0;
    const int n_sources = ceil_div(n_samples, args.samples_per_source);
    const u16* starts = args.store.starts_of(blockIdx.y, first_entry >> job.bin_bits);
    const int* exponents = args.store.exponents_of(blockIdx.y);
    const auto run_of = [&](int source) {
      if (source >= n_sources) return Run{};
      return Run{starts[source], starts[source + args.store.max_sources], exponents[source]};
    };
    const int team = threadIdx.x / team_size, n_teams = blockDim.x / team_size;
    Run next = run_of(team);
    const auto verdicts = Sink::verdicts(args.sink);

    u32 largest = exponent_of(0) + 127;
    for (int source = threadIdx.x; source < n_sources; source += blockDim.x) {
      largest = greater<u32>(largest, exponents[source] + 127);
    }
    const Slice slice;
    const int exponent = int(slice.begin(largest)) - 127;
    if (!Sink::admits(verdicts)) return;

    int n_records = 0;
    for_each_pass<TableSums>([&](int pass) {
      if (pass > 0) next = run_of(team), n_records = 0;
      for (int source = team; source < n_sources; source += n_teams) {
        const Run run = next;
        n_records += run.end - run.begin;
        next = run_of(source + n_teams);
        const Item* records =
            reinterpret_cast<const Item*>(args.store.records) +
            (i64(blockIdx.y) * args.store.max_sources + source) * args.records_per_source;
        const float scale =
            power_of_two(TableSums::scale_exponent(exponent) - Item::scale_exponent(run.exponent));
        const auto for_each_record = [&](auto visit) {
          for (int r = run.begin + threadIdx.x % team_size; r < run.end;
               r += team_size * loads_in_flight) {
            Item loaded[loads_in_flight];
#pragma unroll
            for (int k = 0; k < loads_in_flight; ++k) {
              if (r + k * team_size < run.end) loaded[k] = records[r + k * team_size];
            }
#pragma unroll
            for (int k = 0; k < loads_in_flight; ++k) {
              if (r + k * team_size >= run.end) continue;
              const u32 first = loaded[k].first(job.bin_bits) - first_in_bin;
              if (first >> job.slice_bits == 0)
                visit(decode(loaded[k], first, job.bin_bits, scale));
            }
          }
        };
        if (run.end - run.begin <= 256 || !joins_terms) {
          for_each_record([&](const Terms& terms) { terms.add_to(slice, pass); });
          continue;
        }
        // Samples that crowd into one cell make long runs, whose atomics would all wait for each
        // other. Up to eight terms fit in an int, so a thread adds up those for the same entries.
        Terms held = {};
        int n_held = 0;
        for_each_record([&](const Terms& terms) {
          const bool joins = terms.first == held.first && terms.second == held.second && n_held < 8;
          if (!joins) held.add_to(slice);
#pragma unroll
          for (int v = 0; v < 2 * F; ++v)
            held.values[v] = terms.values[v] + (joins ? held.values[v] : 0);
          held.first = terms.first, held.second = terms.second;
          n_held = joins ? n_held + 1 : 1;
        });
        held.add_to(slice);
      }
    });
    // With a record for each entry of the bin, to judge by this team's share, few go untouched.
    if (prefetches && n_records * lesser(n_teams, n_sources) >> job.bin_bits) {
      Slice::template prefetch<Sink>(args.sink, job.level, first_entry, 1u << job.slice_bits);
    }
    slice.template drain<Sink>(args.sink, job.level, first_entry, 1u << job.slice_bits, exponent);
  }

  DEVICE static Terms decode(const Item& record, u32 first, int bin_bits, float scale) {
    Terms terms = {first, first ^ record.difference(bin_bits)};
    const auto values = record.values();
    if constexpr (has_derivatives<Real>) {
#pragma unroll
      for (int v = 0; v < 2 * F; ++v) terms.values[v] = TableSums::term(values[v] * scale);
    } else {
      // Unfused, so that a record gives the same integers whichever loop reads it.
      const float upper =
          __fmul_rn(record.share_steps(bin_bits), Item::share_step(bin_bits) * scale);
#pragma unroll
      for (int f = 0; f < F; ++f) {
        terms.values[f] = TableSums::term(values[f] * (scale - upper));
        terms.values[F + f] = TableSums::term(values[f] * upper);
      }
    }
    return terms;
  }
};

}  // namespace fusefield
