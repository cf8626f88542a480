// Second half of the parameter gradient of large levels: sums grid_bin's records.
//
// A block owns one slice (blockIdx.x) of one level (blockIdx.y). What a source has for its bin is
// a *run*. A warp lays up to 32 runs end to end, and deals them to its lanes in *pieces* of a few
// records, so that runs of any length keep all lanes busy.
#include "fusefield/grids/records.cuh"
#include "fusefield/grids/slice.cuh"

namespace fusefield {

template <typename T, int F, typename Real, typename Slice, typename Sink, bool Merges>
struct GridAccumulate {
  static constexpr int min_blocks = 2;  // more would leave too little L1 cache for loads in flight
  using Item = Record<T, F, Real>;
  using Merged = Record<T, F, Real, true>;
  using TableSums = typename Slice::TableSums;
  static constexpr int n_warps = 16;  // of a block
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
    int begin, end;
    int exponent, is_merged;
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
    const int n_samples = args.active.include(blockIdx.y) ? args.n_samples : 0;
    const int n_sources = ceil_div(n_samples, args.samples_per_source);
    const u16* starts = args.store.starts_of(blockIdx.y, first_entry >> job.bin_bits);
    const SourceInfo* infos = args.store.infos_of(blockIdx.y);
    const int per_warp = lesser(ceil_div(n_sources, n_warps), 32);
    const int first_source = __shfl_sync(all_lanes, int(threadIdx.x / 32), 0) * per_warp;
    const auto run_from = [&](int first) {
      const int source = first + lane_index();
      if (source >= n_sources || lane_index() >= per_warp) return Run{};
      return Run{starts[source], starts[source + args.store.max_sources], infos[source].exponent,
                 infos[source].is_merged};
    };
    Run run = run_from(first_source);
    const auto verdicts = Sink::verdicts(args.sink);

    u32 largest = exponent_of(0) + 127;
    for (int source = threadIdx.x; source < n_sources; source += blockDim.x) {
      largest = greater<u32>(largest, infos[source].exponent + 127);
    }
    const Slice slice;
    const int exponent = int(slice.begin(largest)) - 127;
    if (!Sink::admits(verdicts)) return;

    // With a record for each entry of the bin, to judge by this warp's share, few go untouched.
    const bool is_dense = warp_sum(run.end - run.begin) * n_sources >= per_warp << job.bin_bits;
    for_each_pass<TableSums>([&](int pass) {
      for (int first = first_source; first < n_sources; first += n_warps * per_warp) {
        if (pass > 0 || first > first_source) run = run_from(first);
        const Item* records =
            reinterpret_cast<const Item*>(args.store.records) +
            (i64(blockIdx.y) * args.store.max_sources + first) * args.records_per_source;
        const u32* words = &records->words[0];
        const bool is_merged = Merges && run.is_merged;
        add_runs<Item>(args, slice, words, is_merged ? Run{} : run, exponent, pass);
        if (Merges) add_runs<Merged>(args, slice, words, is_merged ? run : Run{}, exponent, pass);
      }
    });
    if (prefetches && is_dense) {
      Slice::template prefetch<Sink>(args.sink, job.level, first_entry, 1u << job.slice_bits);
    }
    slice.template drain<Sink>(args.sink, job.level, first_entry, 1u << job.slice_bits, exponent);
  }

  // Each lane brings the run of one source. `words` are the records of the first lane's source.
  template <typename Kind>
  DEVICE static void add_runs(const Args& args, const Slice& slice, const u32* words,
                              const Run& run, int exponent, int pass) {
    constexpr int piece = Kind::n_words > 5 ? 1 : 2;
    constexpr int in_flight = greater(1, 8 / (piece * Kind::n_words));
    const auto job = args.jobs[blockIdx.y];
    const u32 first_in_bin = blockIdx.x << job.slice_bits & ((1 << job.bin_bits) - 1);
    const int n_own = ceil_div<u32>(run.end - run.begin, piece);
    const int end_of_own = inclusive_sum(n_own);
    const int n_pieces = __shfl_sync(all_lanes, end_of_own, 31);
    const int own_shift = run.begin - (end_of_own - n_own) * piece;
    const float own_scale =
        power_of_two(TableSums::scale_exponent(exponent) - Kind::scale_exponent(run.exponent));

    const auto for_each_record = [&](auto visit) {
      for (int first = 0; first < n_pieces; first += 32 * in_flight) {
        Kind loaded[in_flight][piece];
        int n_left[in_flight];
        float scales[in_flight];
#pragma unroll
        for (int j = 0; j < in_flight; ++j) {
          const int number = first + 32 * j + lane_index();
          int owner = 0;  // past the last piece it is lane 31, whose run has then ended
#pragma unroll
          for (int step = 16; step > 0; step /= 2) {
            if (__shfl_sync(all_lanes, end_of_own, owner + step - 1) <= number) owner += step;
          }
          const int begin = number * piece + __shfl_sync(all_lanes, own_shift, owner);
          n_left[j] = __shfl_sync(all_lanes, run.end, owner) - begin;
          scales[j] = __shfl_sync(all_lanes, own_scale, owner);
          const Kind* records = reinterpret_cast<const Kind*>(
              words + (owner * args.records_per_source * Item::n_words + begin * Kind::n_words));
#pragma unroll
          for (int k = 0; k < piece; ++k) {
            if (k < n_left[j]) loaded[j][k] = records[k];
          }
        }
#pragma unroll
        for (int r = 0; r < in_flight * piece; ++r) {
          if (r % piece >= n_left[r / piece]) continue;
          const Kind& record = loaded[r / piece][r % piece];
          const u32 entry = record.first(job.bin_bits) - first_in_bin;
          if (entry >> job.slice_bits == 0) {
            visit(decode(record, entry, job.bin_bits, scales[r / piece]));
          }
        }
      }
    };
    if (!joins_terms || __all_sync(all_lanes, run.end - run.begin <= 256 >> Kind::sample_bits)) {
      return for_each_record([&](const Terms& terms) { terms.add_to(slice, pass); });
    }
    // Samples that crowd into one cell make long runs, whose atomics would all wait for each other.
    // The terms of eight samples fit in an int, so a thread adds up those for the same entries.
    Terms held = {u32(lane_index()), u32(lane_index())};
    int n_held = 0;
    for_each_record([&](const Terms& terms) {
      const bool joins = terms.first == held.first && terms.second == held.second &&
                         n_held < 8 >> Kind::sample_bits;
      if (!joins) held.add_to(slice);
#pragma unroll
      for (int v = 0; v < 2 * F; ++v)
        held.values[v] = terms.values[v] + (joins ? held.values[v] : 0);
      held.first = terms.first, held.second = terms.second;
      n_held = joins ? n_held + 1 : 1;
    });
    held.add_to(slice);
  }

  template <typename Kind>
  DEVICE static Terms decode(const Kind& record, u32 first, int bin_bits, float scale) {
    Terms terms = {first, first ^ record.difference(bin_bits)};
    const auto values = record.values();
    if constexpr (!Kind::has_share) {
#pragma unroll
      for (int v = 0; v < 2 * F; ++v) terms.values[v] = TableSums::term(values[v] * scale);
    } else {
      // Unfused, so that a record gives the same integers whichever loop reads it.
      const float upper =
          __fmul_rn(record.share_steps(bin_bits), Kind::share_step(bin_bits) * scale);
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
