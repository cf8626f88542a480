// Looks levels up that fit in shared memory, and writes feature planes.
//
// A block copies the table of level blockIdx.y there, then serves its share of the batch. A thread
// takes four consecutive samples, so that its global accesses are wide. Results equal
// grid_gather's.
#include "fusefield/encodings/tree.cuh"
#include "fusefield/grids/grid.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

template <typename T, typename Grid>
struct GridGatherStaged {
  static constexpr int min_blocks = 1;
  static constexpr int F = Grid::n_features;

  struct Args {
    const float* x;
    const float* params;
    T* features;
    i64 n_samples;
    int stride;
    Level levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const Level level = args.levels[blockIdx.y];
    T* table = shared_memory<T>();
    constexpr int width = Grid::alignment;
    const float* source = args.params + level.first_param;
#pragma unroll 8
    for (u32 i = width * threadIdx.x; i < level.n_entries * F; i += width * blockDim.x) {
      store_vector(table + i, narrow<T>(load_vector<width>(source + i)));
    }
    __syncthreads();

    const auto fetch = [&](u32 entry) { return widen(load_vector<F>(table + entry * F)); };
    const int n = args.n_samples;
    with_known_indexing(level, [&](const Level& level) {
      for (int first = 4 * global_thread_index(); first < n; first += 4 * gridDim.x * blockDim.x) {
        typename Grid::Position positions[4];
        typename Grid::Features sums[4];
        Grid::four_positions(positions, args.x, first, n);
#pragma unroll
        for (int s = 0; s < 4; ++s) {
          const auto cell = Grid::locate(level, positions[s]);
          sums[s] = Grid::interpolate_side(level, cell, 0, fetch);
          if constexpr (Grid::Reads::n_sides == 2) {
            const auto upper = Grid::interpolate_side(level, cell, 1, fetch);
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
