// First half of the parameter gradient of large levels: sorts contributions by region of the table.
//
// A block takes a run of samples (blockIdx.x) on one level (blockIdx.y). It counts its records per
// bin, turns the counts into starts, and writes the records in that order through shared memory.
// A thread handles `Units` groups of corners.
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/grids/records.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

template <typename T, typename Grid, int Threads, int Units, int MinBlocks>
struct GridBin {
  static constexpr int min_blocks = MinBlocks;
  static constexpr int F = Grid::n_features;
  using Corners = typename Grid::Writes;
  using Item = Record<T, F>;
  static constexpr int size = Corners::group_size;
  static constexpr int n_pairs = Threads * Units * size;
  static constexpr int samples_per_source = Threads * Units / Corners::n_groups;

  struct Args {
    const float* x;
    const float* upstream;
    i64 n_samples;
    i64 seed;
    RecordStore store;
    int stride;
    BinnedLevel jobs[max_levels_per_launch];
  };

  struct Unit {
    Cell<Grid::n_dims> cell;
    Vector<float, F> upstream;
    Vector<u32, size> first, second;
    u32 ranks[size];  // within their bins: the first record's, and above it any second one's
  };

  DEVICE static void run(const Args& args) {
    const BinnedLevel job = args.jobs[blockIdx.y];
    const int n = args.n_samples, first_sample = blockIdx.x * samples_per_source;
    if (first_sample >= n) return;
    const int n_bins = ((job.level.n_entries - 1) >> job.bin_bits) + 1;
    Item* staged = shared_memory<Item>();
    u32* scratch = reinterpret_cast<u32*>(staged + n_pairs);
    u32* starts = scratch + 32;  // n_bins + 1 counters, padded to a multiple of 128

    Unit units[Units];
    u32 largest = 0;
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      const int i = lesser(first_sample + sample_of(u), n - 1);
      units[u].cell = Grid::locate_for_writing(job.level, Grid::position(args.x, i), args.seed, i);
#pragma unroll
      for (int f = 0; f < F; ++f) {
        units[u].upstream[f] =
            args.upstream[(job.level.first_upstream_plane + f) * args.stride + i];
        largest = greater(largest, magnitude_bits(units[u].upstream[f]));
      }
    }
    for (int bin = threadIdx.x; bin < ceil_div(n_bins + 1, 128) * 128; bin += Threads) {
      starts[bin] = 0;
    }
    const int exponent = exponent_of(block_max(largest, scratch));

#pragma unroll
    for (int u = 0; u < Units; ++u) {
      if (first_sample + sample_of(u) < n) count(units[u], job, group_of(u), starts);
    }
    __syncthreads();
    if (threadIdx.x < 32) counts_to_starts(starts, n_bins + 1);
    __syncthreads();

    const i64 source = i64(blockIdx.y) * args.store.max_sources + blockIdx.x;
    Item* records = reinterpret_cast<Item*>(args.store.records) + source * 2 * n_pairs;
    const float scale = power_of_two(Item::scale_exponent(exponent));
#pragma unroll
    for (int u = 0; u < Units; ++u) {
      if (first_sample + sample_of(u) >= n) continue;
      emit(units[u], job, group_of(u), scale, [&](u32 entry, u32 rank, const Item& record) {
        // Shared memory has room for one record per pair. The rare surplus goes out directly.
        const u32 place = starts[entry >> job.bin_bits] + rank;
        if (place < n_pairs) {
          staged[place] = record;
        } else {
          records[place] = record;
        }
      });
    }
    for (int bin = threadIdx.x; bin <= n_bins; bin += Threads) {
      args.store.starts_of(blockIdx.y, bin)[blockIdx.x] = starts[bin];
    }
    if (threadIdx.x == 0) args.store.exponents_of(blockIdx.y)[blockIdx.x] = exponent;
    __syncthreads();

    const int n_words = lesser<int>(starts[n_bins], n_pairs) * Item::n_words;
    for (int word = 4 * threadIdx.x; word < n_words; word += 4 * Threads) {
      store_vector(&records->words[0] + word, load_vector<4>(shared_memory<u32>() + word));
    }
  }

  DEVICE static int sample_of(int unit) {
    return (unit * Threads + threadIdx.x) / Corners::n_groups;
  }

  DEVICE static int group_of(int unit) {
    return (unit * Threads + threadIdx.x) % Corners::n_groups;
  }

  DEVICE static void count(Unit& unit, const BinnedLevel& job, int group, u32* counts) {
    unit.first = Grid::template entries<Corners>(job.level, unit.cell, 0, group);
    unit.second = Grid::template entries<Corners>(job.level, unit.cell, 1, group);
#pragma unroll
    for (int k = 0; k < size; ++k) {
      unit.ranks[k] = atomicAdd(counts + (unit.first[k] >> job.bin_bits), 1u);
    }
#pragma unroll
    for (int k = 0; k < size; ++k) {
      if (!Item::can_pair(unit.first[k], unit.second[k], job.slice_bits)) {
        unit.ranks[k] |= atomicAdd(counts + (unit.second[k] >> job.bin_bits), 1u) << 16;
      }
    }
  }

  template <typename Put>
  DEVICE static void emit(const Unit& unit, const BinnedLevel& job, int group, float scale,
                          Put put) {
    const float share = Corners::n_sides == 2 ? unit.cell.upper_weight[0] : 0.f;
#pragma unroll
    for (int k = 0; k < size; ++k) {
      const u32 first = unit.first[k], second = unit.second[k];
      const float weight = scale * Corners::weight(unit.cell, 0, group * size + k, 0);
      const auto record = [&](u32 entry, u32 neighbour, float part) {
        Vector<float, F> values;
#pragma unroll
        for (int f = 0; f < F; ++f) values[f] = unit.upstream[f] * weight * part;
        return Item::make(entry, neighbour, share, values, job.bin_bits);
      };
      if (Item::can_pair(first, second, job.slice_bits)) {
        put(first, unit.ranks[k], record(first, second, 1.f));
      } else {
        put(first, unit.ranks[k] & 0xffff, record(first, first, 1 - share));
        put(second, unit.ranks[k] >> 16, record(second, second, share));
      }
    }
  }

  // An exclusive prefix sum by one warp.
  DEVICE static void counts_to_starts(u32* counts, int n) {
    u32 before = 0;
    for (int base = 0; base < n; base += 128) {
      Vector<u32, 4> four = load_vector<4>(counts + base + 4 * lane_index());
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
      store_vector(counts + base + 4 * lane_index(), four);
      before += __shfl_sync(all_lanes, inclusive, 31);
    }
  }
};

}  // namespace fusefield
