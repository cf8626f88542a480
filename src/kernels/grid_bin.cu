// First half of the parameter gradient of large levels: sorts contributions by region of the table.
//
// A block takes a run of samples (blockIdx.x) through its row's share of the levels, loading the
// next level's gradients while it works. For each it counts its records per bin, turns the counts
// into starts, and writes the records in that order through shared memory. A thread handles `Units`
// groups of corners.
//
// Where consecutive samples share cells, a block that `Merges` first cuts them into *stretches* of
// a few samples in one cell. A thread then adds up one stretch, and writes merged records for it.
//
// The first rows of blocks do reduce_gradient's work instead, which mostly waits.
#include "fusefield/grids/contributions.cuh"
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/grids/records.cuh"
#include "fusefield/ptx/memory.cuh"
#include "reduce_gradient.cu"

namespace fusefield {

template <typename T, typename Grid, typename Real, int Threads, int Units, bool Merges,
          typename Reduce>
struct GridBin {
  static constexpr int min_blocks = 2;
  static constexpr int F = Grid::n_features;
  using Samples = Contributions<Grid, Real>;
  using Corners = typename Samples::Corners;
  using Level = typename Grid::Level;
  using Job = BinnedLevel<Level>;
  using Item = Record<T, F, Real>;
  using Merged = Record<T, F, Real, true>;
  using Positions = Vector<typename Samples::Position, Units>;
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
  static constexpr int both_sides = -1;

  // The block's shared memory. A stretch is its first sample in the source, and 4 bits of length.
  struct Shared {
    u32 *maxima, *n_stretches, *counts, *starts, *staged;
    u16* stretches;

    DEVICE explicit Shared(int n_counters) {
      maxima = shared_memory<u32>();
      n_stretches = maxima + 31;
      stretches = reinterpret_cast<u16*>(maxima + 32);
      counts = maxima + 32 + (Merges ? Threads / 2 : 0);
      starts = counts + n_counters;
      staged = starts + n_counters;
    }
  };

  DEVICE static void run(const Args& args) {
    const int row = blockIdx.y - args.n_reducing_rows, step = gridDim.y - args.n_reducing_rows;
    if (row < 0) return Reduce::run(args.reduce, blockIdx.y * gridDim.x + blockIdx.x);
    const int finest = args.source.active.count() - 1 - row, n = args.source.n_samples;
    if (blockIdx.x * samples_per_source >= n || finest < 0) return;
    const Shared shared(args.n_counters);
    Positions positions = load_positions(args, n);
    Upstream upstream = load_upstream(args, finest, n);
    int coarsest = finest % step;
    for (int bin = threadIdx.x; bin < args.n_counters; bin += Threads) shared.counts[bin] = 0;
    if constexpr (Merges) {
      if (threadIdx.x == 0) *shared.n_stretches = 0;
      const float distance = distance_from_neighbour(positions[0]);
      if (vote_to_merge(distance, args.jobs[coarsest].level)) {
        while (merge_level(args, coarsest, n, shared)) {
          if ((coarsest += step) > finest) return;
          if (!vote_to_merge(distance, args.jobs[coarsest].level)) break;
        }
        // Loading these again leaves their registers to merge_level.
        positions = load_positions(args, n);
        upstream = load_upstream(args, finest, n);
      }
    } else {
      __syncthreads();
    }

    // Backwards, so that grid_accumulate starts with records that are still in the cache.
    for (int index = finest; index >= coarsest; index -= step) {
      const Job job = args.jobs[index];
      Unit units[Units];
      with_known_indexing(job.level, [&](const Level& level) {
#pragma unroll
        for (int u = 0; u < Units; ++u) {
          units[u].cell =
              Samples::locate(level, positions[u], Samples::seed(args.source), sample_of(u));
          if (sample_of(u) < n) count(units[u], level, job, group_of(u), shared.counts);
        }
      });
      const u32 largest = bound(job.level, positions, upstream);
      write_sorted<Item>(args, index, largest, shared, [&](Item* sorted, float scale) {
#pragma unroll
        for (int u = 0; u < Units; ++u) {
          if (sample_of(u) >= n) continue;
          emit(units[u], upstream[u], scale, job, group_of(u), shared.starts, sorted);
        }
        if (index - step >= coarsest) upstream = load_upstream(args, index - step, n);
      });
    }
  }

  // A barrier, and a guess whether merge_level will succeed. Where it is wrong, only time is lost.
  // Warp votes show the compiler that lanes agree, without which all later code spills registers.
  DEVICE static bool vote_to_merge(float distance, const Level& level) {
    const int n_near = __syncthreads_count(distance * level.scale < 1.1f / Units);
    return __any_sync(all_lanes, n_near > Threads / 2);
  }

  // Sorts a level with a thread for each stretch, unless there are too many of those.
  DEVICE static bool merge_level(const Args& args, int index, int n, const Shared& shared) {
    const Positions positions = load_positions(args, n);
    const Job job = args.jobs[index];
    const Upstream upstream = load_upstream(args, index, n);
    const int n_stretches = list_stretches(job.level, positions, n, shared);
    if (__any_sync(all_lanes, n_stretches > Threads)) return false;
    const u32 largest = bound(job.level, positions, upstream);
    Unit unit;
    Vector<float, 2 * F> sums[size] = {};
    if (threadIdx.x < n_stretches) {
      add_stretch(sums, unit.cell, args.source, job.level, shared.stretches[threadIdx.x]);
      count(unit, job.level, job, 0, shared.counts);
    }
    write_sorted<Merged>(args, index, largest, shared, [&](Merged* sorted, float scale) {
      if (threadIdx.x == 0) *shared.n_stretches = 0;
      if (threadIdx.x < n_stretches) emit_merged(unit, sums, scale, job, shared.starts, sorted);
    });
    return true;
  }

  // Once records are counted. emit_to(sorted, scale) writes those of this thread.
  template <typename Kind, typename EmitTo>
  DEVICE static void write_sorted(const Args& args, int index, u32 largest, const Shared& shared,
                                  EmitTo emit_to) {
    const Job job = args.jobs[index];
    const int n_bins = ((job.level.n_entries - 1) >> job.bin_bits) + 1;
    const int exponent = exponent_of_terms(block_max(largest, shared.maxima));
    if (threadIdx.x < 32) counts_to_starts(shared.counts, shared.starts, n_bins);
    __syncthreads();

    const i64 source = i64(index) * args.store.max_sources + blockIdx.x;
    u32* records = args.store.records + source * 2 * n_pairs * Item::n_words;
    const float scale = power_of_two(Kind::scale_exponent(exponent));
    int n_words = shared.starts[n_bins] * Kind::n_words;
    if (n_words <= args.n_staged * Item::n_words) {
      emit_to(reinterpret_cast<Kind*>(shared.staged), scale);
    } else {  // so many pairs were split that shared memory is too small
      emit_to(reinterpret_cast<Kind*>(records), scale);
      n_words = 0;
    }
    for (int bin = threadIdx.x; bin <= n_bins; bin += Threads) {
      args.store.starts_of(index, bin)[blockIdx.x] = shared.starts[bin];
    }
    if (threadIdx.x == 0) {
      args.store.infos_of(index)[blockIdx.x] = {short(exponent), Kind::sample_bits > 0};
    }
    __syncthreads();

#pragma unroll 4
    for (int word = 4 * threadIdx.x; word < n_words; word += 4 * Threads) {
      store_vector(records + word, load_vector<4>(shared.staged + word));
    }
  }

  DEVICE static u32 bound(const Level& level, const Positions& positions,
                          const Upstream& upstream) {
    u32 largest = 0;
#pragma unroll
    for (int k = 0; k < Units * F; ++k) {
      largest = greater(largest, Samples::bound(level, positions[k / F], upstream[k / F][k % F]));
    }
    return largest;
  }

  DEVICE static float distance_from_neighbour(const typename Samples::Position& position) {
    float sum = 0.f;
#pragma unroll
    for (int d = 0; d < Grid::n_dims; ++d) {
      sum += fabsf(position[d] - __shfl_xor_sync(all_lanes, position[d], 1));
    }
    return sum;
  }

  // Cuts the samples into stretches within one cell, in any order, and counts those. One barrier.
  DEVICE static int list_stretches(const Level& level, const Positions& positions, int n,
                                   const Shared& shared) {
    const u32 up_to_own = all_lanes >> (31 - lane_index());
    u32 cuts[Units], firsts[Units], total = 0;
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      const auto cell = Samples::locate(level, positions[u], 0, 0);
      bool enters = lane_index() == 0 || sample_of(u) >= n;
#pragma unroll
      for (int d = 0; d < Grid::n_dims; ++d) {
        enters |= cell.lower[d] != __shfl_up_sync(all_lanes, cell.lower[d], 1);
      }
      const u32 n_before = lane_index() - 31 + __clz(__ballot_sync(all_lanes, enters) & up_to_own);
      const bool is_cut = n_before % (1 << merged_bits) == 0;
      cuts[u] = __ballot_sync(all_lanes, is_cut);
      firsts[u] = __ballot_sync(all_lanes, is_cut && sample_of(u) < n);
      total += __popc(firsts[u]);
    }
    u32 place = 0;
    if (lane_index() == 0) place = atomicAdd(shared.n_stretches, total);
    place = __shfl_sync(all_lanes, place, 0);
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      const u32 own = place + __popc(firsts[u] & up_to_own / 2);
      const u32 length = __ffs((cuts[u] >> 1 | 1u << 31) >> lane_index());
      if (firsts[u] >> lane_index() & 1 && own < Threads) {
        shared.stretches[own] = (u * Threads + threadIdx.x) << 4 | length;
      }
      place += __popc(firsts[u]);
    }
    __syncthreads();
    return *shared.n_stretches;
  }

  DEVICE static void add_stretch(Vector<float, 2 * F> (&sums)[size], typename Samples::Spot& cell,
                                 const GradientSource& source, const Level& level, u32 stretch) {
    const int first = blockIdx.x * samples_per_source + (stretch >> 4);
#pragma unroll 1
    for (int i = first; i < first + int(stretch % 16); ++i) {
      cell = Samples::locate(level, Samples::position(source, i), 0, i);
#pragma unroll
      for (int f = 0; f < F; ++f) {
        const float upstream = Samples::upstream(source, level, f, i);
#pragma unroll
        for (int k = 0; k < 2 * size; ++k) {
          sums[k / 2][k % 2 * F + f] += Samples::term(cell, k % 2, k / 2, upstream);
        }
      }
    }
  }

  DEVICE static void emit_merged(const Unit& unit, const Vector<float, 2 * F> (&sums)[size],
                                 float scale, const Job& job, const u32* starts, Merged* sorted) {
    for_each_record(unit, job, 0, [&](int k, u32 entry, u32 rank, u32 run_length, int side) {
      Vector<float, 2 * F> values = {};
#pragma unroll
      for (int v = 0; v < (side == both_sides ? 2 : 1) * F; ++v) {
        values[v] = sums[k][side == 1 ? F + v : v] * scale;
      }
      sorted[starts[entry >> job.bin_bits] + rank] =
          Merged::make(entry, run_length, 0.f, values, job.bin_bits);
    });
  }

  DEVICE static int sample_of(int unit) {
    return blockIdx.x * samples_per_source + (unit * Threads + threadIdx.x) / Corners::n_groups;
  }

  DEVICE static int loaded_sample(int unit, int n) { return lesser(sample_of(unit), n - 1); }

  DEVICE static int group_of(int unit) {
    return (unit * Threads + threadIdx.x) % Corners::n_groups;
  }

  DEVICE static Positions load_positions(const Args& args, int n) {
    Positions positions;
#pragma unroll
    for (int u = 0; u < Units; ++u)
      positions[u] = Samples::position(args.source, loaded_sample(u, n));
    return positions;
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
      // Under a hash that xors its axes, the sides of all corners differ in the same bits.
      const bool is_like_first = Grid::Hashing::xors && level.hashed && step_bits(Grid::mode) == 1;
      const u32 low = is_like_first ? unit.first[0] : unit.first[k];
      const u32 high = is_like_first ? second[0] : second[k];
      unit.ranks[k] = rank + (Item::run_length(low, high) << 16);
      all_pair &= Item::can_pair(low, high, job.slice_bits);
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
    constexpr bool shares_vary = Grid::mode == Interpolation::Cubic;
    const float first_share = Samples::share(unit.cell, 0);
    for_each_record(unit, job, group, [&](int k, u32 entry, u32 rank, u32 run_length, int side) {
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
    });
  }

  // Calls put(corner in the group, first entry, rank, run length, side) for each record.
  template <typename Put>
  DEVICE static void for_each_record(const Unit& unit, const Job& job, int group, Put put) {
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
      const u32 inclusive = inclusive_sum(own);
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
