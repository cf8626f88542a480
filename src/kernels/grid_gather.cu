// Looks levels up in global memory, and writes feature planes and perhaps their slopes.
//
// A row of blocks has one level, so the GPU works through one table at a time and finds it in the
// cache. If that holds two, a row pairs a coarse level with a fine one, whose limits differ.
// Two adjacent lanes share a sample, one for each side of the cell along axis 0: their entries
// mostly lie in one 32-byte sector, which then costs a single transaction.
#include "fusefield/encodings/tree.cuh"
#include "fusefield/grids/grid.cuh"

namespace fusefield {

template <typename T, typename Grid, int SamplesPerThread, bool WithSlopes>
struct GridGather {
  static constexpr int min_blocks = 1;
  static constexpr int n_sides = Grid::Reads::n_sides, F = Grid::n_features;
  static constexpr int n_slopes = WithSlopes ? Grid::n_dims : 0;

  struct Args {
    const float* x;
    typename Grid::Tables params;
    T* features;
    float* slopes;
    SampleCount n_samples;
    int stride;
    int n_planes;  // of features, and so of the slopes along each axis
    int n_levels;
    int row_bits;  // a row of blocks has 2^row_bits levels
    ActiveLevels active;
    Level levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const int block = blockIdx.x >> args.row_bits;
    const int index = blockIdx.y + gridDim.y * (blockIdx.x - (block << args.row_bits));
    if (index >= args.n_levels) return;
    const Level level = args.levels[index];
    const int n = args.n_samples, side = threadIdx.x % n_sides, step = blockDim.x / n_sides;
    const int first = block * step * SamplesPerThread + threadIdx.x / n_sides;
    if (counts_on_device && block * step * SamplesPerThread >= n) return;
    const auto fetch = [&](u32 entry) {
      return widen(narrow<T>(Grid::load_entry(args.params, level, entry)));
    };

    const auto store = [&](int s, int part, const typename Grid::Features& values) {
      const int i = first + s * step;
      if (side != part % n_sides || i >= n) return;
      if (part == 0) {
        store_features<1>(args.features, args.stride, level.first_feature, i, &values);
      } else {
        float* planes = args.slopes + i64(part - 1) * args.n_planes * args.stride;
        store_features<1>(planes, args.stride, level.first_feature, i, &values);
      }
    };
    if (!args.active.include(index)) {
#pragma unroll 1
      for (int s = 0; s < SamplesPerThread; ++s) {
        for (int part = 0; part <= n_slopes; ++part) store(s, part, {});
      }
      return;
    }

    typename Grid::Position positions[SamplesPerThread];
    Vector<typename Grid::Features, 1 + n_slopes> sums[SamplesPerThread];
#pragma unroll
    for (int s = 0; s < SamplesPerThread; ++s) {
      positions[s] = Grid::position(args.x, lesser(first + s * step, n - 1));
    }
#pragma unroll
    for (int s = 0; s < SamplesPerThread; ++s) {
      const auto cell = Grid::locate(level, positions[s]);
      sums[s] = Grid::template interpolate_side<n_slopes>(level, cell, side, fetch);
    }
#pragma unroll
    for (int s = 0; s < SamplesPerThread; ++s) {
#pragma unroll
      for (int part = 0; part <= n_slopes; ++part) {
        auto& sum = sums[s][part];
        if constexpr (n_sides == 2) {
#pragma unroll
          for (int f = 0; f < F; ++f) sum[f] += __shfl_xor_sync(all_lanes, sum[f], 1);
        }
        store(s, part, sum);
      }
    }
  }
};

}  // namespace fusefield
