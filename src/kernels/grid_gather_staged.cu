// Looks levels up that fit in shared memory, and writes feature planes.
//
// A block copies the table of level blockIdx.y there, then serves its share of the batch. A thread
// takes four consecutive samples, so that its global accesses are wide. Results equal
// grid_gather's.
#include "fusefield/encodings/tree.cuh"
#include "fusefield/grids/grid.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Unless `MaxBytes` is 0, tables may be larger than that, and their ends stay in global memory.
template <typename T, typename Grid, int MaxBytes>
struct GridGatherStaged {
  static constexpr int min_blocks = 1;
  static constexpr int F = Grid::n_features;

  struct Args {
    const float* x;
    typename Grid::Tables params;
    T* features;
    SampleCount n_samples;
    int stride;
    ActiveLevels active;
    Level levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const Level level = args.levels[blockIdx.y];
    const bool is_active = args.active.include(blockIdx.y);
    T* table = shared_memory<T>();
    constexpr u32 max_entries = MaxBytes ? MaxBytes / (F * sizeof(T)) : ~0u;
    const int n_entries = is_active ? lesser(level.n_entries, max_entries) : 0;
    Grid::stage(table, Grid::table_of(args.params, level), n_entries * F);
    __syncthreads();

    const auto fetch = [&](u32 entry) {
      if (!MaxBytes) return widen(load_vector<F>(table + entry * F));
      // As two guarded loads, because a branch would wait for each in turn.
      typename Grid::Features far = {};
      if (entry >= max_entries) far = Grid::load_entry(args.params, level, entry);
      Vector<T, F> found = narrow<T>(far);
      if (entry < max_entries) found = load_vector<F>(table + entry * F);
      return widen(found);
    };
    const int n = args.n_samples, step = 4 * gridDim.x * blockDim.x;
    if (!is_active) {
      const typename Grid::Features zeros[4] = {};
      for (int first = 4 * global_thread_index(); first < n; first += step) {
        store_features<4>(args.features, args.stride, level.first_feature, first, zeros);
      }
      return;
    }
    with_known_indexing(level, [&](const Level& level) {
      for (int first = 4 * global_thread_index(); first < n; first += step) {
        typename Grid::Position positions[4];
        typename Grid::Features sums[4];
        Grid::four_positions(positions, {args.x, nullptr}, first, n);
#pragma unroll
        for (int s = 0; s < 4; ++s) {
          const auto cell = Grid::locate(level, positions[s]);
          sums[s] = Grid::template interpolate_side<0>(level, cell, 0, fetch)[0];
          if constexpr (Grid::Reads::n_sides == 2) {
            const auto upper = Grid::template interpolate_side<0>(level, cell, 1, fetch)[0];
#pragma unroll
            for (int f = 0; f < F; ++f) sums[s][f] += upper[f];
          }
        }
        store_features<4>(args.features, args.stride, level.first_feature, first, sums);
      }
    });
  }
};

}  // namespace fusefield
