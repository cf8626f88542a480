// Looks levels up in global memory, and writes feature planes.
//
// blockIdx.y is the level, so the GPU works through one table at a time and finds it in the cache.
// Two adjacent lanes share a sample, one for each side of the cell along axis 0: their entries
// mostly lie in one 32-byte sector, which then costs a single transaction.
#include "fusefield/encodings/tree.cuh"
#include "fusefield/grids/grid.cuh"

namespace fusefield {

template <typename T, typename Grid, int SamplesPerThread>
struct GridGather {
  static constexpr int min_blocks = 1;
  static constexpr int n_sides = Grid::Reads::n_sides, F = Grid::n_features;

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
    const int n = args.n_samples, side = threadIdx.x % n_sides, step = blockDim.x / n_sides;
    const int first = blockIdx.x * step * SamplesPerThread + threadIdx.x / n_sides;
    const auto fetch = [&](u32 entry) {
      return widen(narrow<T>(Grid::load_entry(args.params, level, entry)));
    };

    typename Grid::Position positions[SamplesPerThread];
    typename Grid::Features sums[SamplesPerThread];
#pragma unroll
    for (int s = 0; s < SamplesPerThread; ++s) {
      positions[s] = Grid::position(args.x, lesser(first + s * step, n - 1));
    }
#pragma unroll
    for (int s = 0; s < SamplesPerThread; ++s) {
      sums[s] = Grid::interpolate_side(level, Grid::locate(level, positions[s]), side, fetch);
    }
#pragma unroll
    for (int s = 0; s < SamplesPerThread; ++s) {
      if constexpr (n_sides == 2) {
#pragma unroll
        for (int f = 0; f < F; ++f) sums[s][f] += __shfl_xor_sync(all_lanes, sums[s][f], 1);
      }
      const int i = first + s * step;
      if (side == 0 && i < n) {
        store_features<1>(args.features, args.stride, level.first_feature, i, &sums[s]);
      }
    }
  }
};

}  // namespace fusefield
