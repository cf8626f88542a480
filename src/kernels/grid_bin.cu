// First half of the parameter gradient of large levels: sorts contributions by region of the table.
//
// A block takes a run of samples (blockIdx.x) through its row's share of the levels, loading the
// next level's gradients while it works. For each it counts its records per bin, turns the counts
// into starts, and writes the records in that order through shared memory. A thread handles `Units`
// groups of corners.
//
// The first rows of blocks do reduce_gradient's work instead, which mostly waits.
#include "fusefield/grids/contributions.cuh"
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/grids/records.cuh"
#include "fusefield/ptx/memory.cuh"
#include "reduce_gradient.cu"

namespace fusefield {

template <typename T, typename Grid, typename Real, int Threads, int Units, typename Reduce>
struct GridBin {
  static constexpr int min_blocks = 2;
  static constexpr int F = Grid::n_features;
  using Samples = Contributions<Grid, Real>;
  using Corners = typename Samples::Corners;
  using Level = typename Grid::Level;
  using Job = BinnedLevel<Level>;
  using Item = Record<T, F, Real>;
  using Upstream = Vector<Vector<Real, F>, Units>;
  static constexpr int size = Corners::group_size;
  static constexpr int n_pairs = Threads * Units * size;
  static constexpr int samples_per_source = Threads * Units / Corners::n_groups;

  struct Args {
    GradientSource source;
    RecordStore store;
    int n_counters;  // at least store.max_starts, and a multiple of 128
    int n_staged;    // how many records shared memory holds
    int n_reducing_rows;
    Job jobs[max_levels_per_launch];
    typename Reduce::Args reduce;
  };

  struct Unit {
    typename Samples::Spot cell;
    Vector<u32, size> first;
    // The rank within its bin of the first record, in the low 16 bits. The high bits hold the
    // pair's Record::run_length, or if `is_split` is set the second record's rank.
    u32 ranks[size];
  };
  static constexpr u32 is_split = 1u << 31;

  DEVICE static void run(const Args& args) {
    const int row = blockIdx.y - args.n_reducing_rows, n_rows = gridDim.y - args.n_reducing_rows;
    if (row < 0) return Reduce::run(args.reduce, blockIdx.y * gridDim.x + blockIdx.x);
    const int n_levels = args.source.active.count(), n = args.source.n_samples;
    if (blockIdx.x * samples_per_source >= n || row >= n_levels) return;
    u32* maxima = shared_memory<u32>();
    u32* counts = maxima + 32;
    u32* starts = counts + args.n_counters;
    Item* staged = reinterpret_cast<Item*>(starts + args.n_counters);

    typename Samples::Position positions[Units];
#pragma unroll
    for (int u = 0; u < Units; ++u)
      positions[u] = Samples::position(args.source, loaded_sample(u, n));
    // Backwards, so that grid_accumulate starts with records that are still in the cache.
    const auto level_at = [&](int step) { return n_levels - 1 - step; };
    Upstream next = load_upstream(args, level_at(row), n);
    for (int bin = threadIdx.x; bin < args.n_counters; bin += Threads) counts[bin] = 0;
    __syncthreads();

    for (int step = row; step < n_levels; step += n_rows) {
      const int index = level_at(step);
      const Job job = args.jobs[index];
      const int n_bins = ((job.level.n_entries - 1) >> job.bin_bits) + 1;
      Unit units[Units];
      with_known_indexing(job.level, [&](const Level& level) {
#pragma unroll
        for (int u = 0; u < Units; ++u) {
          units[u].cell =
              Samples::locate(level, positions[u], Samples::seed(args.source), sample_of(u));
          if (sample_of(u) < n) count(units[u], level, job, group_of(u), counts);
        }
      });

      const Upstream upstream = next;
      if (step + n_rows < n_levels) next = load_upstream(args, level_at(step + n_rows), n);
      u32 largest = 0;
#pragma unroll
      for (int k = 0; k < Units * F; ++k) {
        largest =
            greater(largest, Samples::bound(job.level, positions[k / F], upstream[k / F][k % F]));
      }
      const int exponent = exponent_of(block_max(largest, maxima));
      if (threadIdx.x < 32) counts_to_starts(counts, starts, n_bins);
      __syncthreads();

      const i64 source = i64(index) * args.store.max_sources + blockIdx.x;
      Item* records = reinterpret_cast<Item*>(args.store.records) + source * 2 * n_pairs;
      const int n_records = starts[n_bins];
      const auto emit_to = [&](Item* sorted) {
        const float scale = power_of_two(Item::scale_exponent(exponent));
#pragma unroll
        for (int u = 0; u < Units; ++u) {
          if (sample_of(u) >= n) continue;
          emit(units[u], upstream[u], scale, job, group_of(u), starts, sorted);
        }
      };
      if (n_records <= args.n_staged) {
        emit_to(staged);
      } else {
        emit_to(records);  // so many pairs were split that shared memory is too small
      }
      for (int bin = threadIdx.x; bin <= n_bins; bin += Threads) {
        args.store.starts_of(index, bin)[blockIdx.x] = starts[bin];
      }
      if (threadIdx.x == 0) args.store.exponents_of(index)[blockIdx.x] = exponent;
      __syncthreads();

      const int n_words = n_records <= args.n_staged ? n_records * Item::n_words : 0;
#pragma unroll 4
      for (int word = 4 * threadIdx.x; word < n_words; word += 4 * Threads) {
        store_vector(&records->words[0] + word, load_vector<4>(&staged->words[0] + word));
      }
    }
  }

  DEVICE static int sample_of(int unit) {
    return blockIdx.x * samples_per_source + (unit * Threads + threadIdx.x) / Corners::n_groups;
  }

  DEVICE static int loaded_sample(int unit, int n) { return lesser(sample_of(unit), n - 1); }

  DEVICE static int group_of(int unit) {
    return (unit * Threads + threadIdx.x) % Corners::n_groups;
  }

  DEVICE static Upstream load_upstream(const Args& args, int index, int n) {
    const Level& level = args.jobs[index].level;
    Upstream upstream;
#pragma unroll
    for (int k = 0; k < Units * F; ++k) {
      upstream[k / F][k % F] =
          Samples::upstream(args.source, level, k % F, loaded_sample(k / F, n));
    }
    return upstream;
  }

  DEVICE static void count(Unit& unit, const Level& level, const Job& job, int group, u32* counts) {
    unit.first = Grid::template entries<Corners>(level, unit.cell, 0, group);
    const auto second = Grid::template entries<Corners>(level, unit.cell, 1, group);
    bool all_pair = true;
#pragma unroll
    for (int k = 0; k < size; ++k) {
      const u32 rank = atomicAdd(counts + (unit.first[k] >> job.bin_bits), 1u);
      unit.ranks[k] = rank + (Item::run_length(unit.first[k], second[k]) << 16);
      all_pair &= Item::can_pair(unit.first[k], second[k], job.slice_bits);
    }
    if (all_pair) return;
#pragma unroll
    for (int k = 0; k < size; ++k) {
      const u32 rank = atomicAdd(counts + (second[k] >> job.bin_bits), 1u);
      unit.ranks[k] = is_split | rank << 16 | (unit.ranks[k] & 0xffff);
    }
  }

  DEVICE static void emit(const Unit& unit, const Vector<Real, F>& upstream, float scale,
                          const Job& job, int group, const u32* starts, Item* sorted) {
    constexpr int both_sides = -1;
    constexpr bool shares_vary = Grid::mode == Interpolation::Cubic;
    const float first_share = Samples::share(unit.cell, 0);
    const auto put = [&](int k, u32 entry, u32 rank, u32 run_length, int side) {
      const int corner = group * size + k;
      const float share = shares_vary ? Samples::share(unit.cell, corner) : first_share;
      Vector<float, Item::n_values> values = {};
      if constexpr (has_derivatives<Real>) {
#pragma unroll
        for (int v = 0; v < (side == both_sides ? Corners::n_sides : 1) * F; ++v) {
          const int own_side = side == both_sides ? v / F : side;
          values[v] = Samples::term(unit.cell, own_side, corner, upstream[v % F] * scale);
        }
      } else {
        const float factor = side == both_sides ? scale : scale * (side ? share : 1 - share);
        const float weight = factor * Samples::weight_of_both_sides(unit.cell, corner);
#pragma unroll
        for (int f = 0; f < F; ++f) values[f] = upstream[f] * weight;
      }
      sorted[starts[entry >> job.bin_bits] + rank] =
          Item::make(entry, run_length, has_derivatives<Real> ? 0.f : share, values, job.bin_bits);
    };
    if (unit.ranks[0] < is_split) {
#pragma unroll
      for (int k = 0; k < size; ++k) {
        put(k, unit.first[k], unit.ranks[k] & 0xffff, unit.ranks[k] >> 16, both_sides);
      }
      return;
    }
    const auto second = Grid::template entries<Corners>(job.level, unit.cell, 1, group);
#pragma unroll
    for (int k = 0; k < size; ++k) {
      put(k, unit.first[k], unit.ranks[k] & 0xffff, 0, 0);
      put(k, second[k], (unit.ranks[k] - is_split) >> 16, 0, 1);
    }
  }

  // An exclusive prefix sum by one warp, which also clears the counts for the next level.
  DEVICE static void counts_to_starts(u32* counts, u32* starts, int n) {
    u32 before = 0;
#pragma unroll 1
    for (int base = 4 * lane_index(); base - 4 * lane_index() < n; base += 128) {
      Vector<u32, 4> four = load_vector<4>(counts + base);
      store_vector(counts + base, Vector<u32, 4>{});
      const u32 own = four[0] + four[1] + four[2] + four[3];
      u32 inclusive = own;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const u32 lower = __shfl_up_sync(all_lanes, inclusive, step);
        if (lane_index() >= step) inclusive += lower;
      }
      u32 start = before + inclusive - own;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const u32 count = four[k];
        four[k] = start;
        start += count;
      }
      store_vector(starts + base, four);
      before += __shfl_sync(all_lanes, inclusive, 31);
    }
    if (n % 128 == 0 && lane_index() == 0) starts[n] = before;
  }
};

}  // namespace fusefield
