// Writes each level's part of the input gradient into a plane per level and axis.
// Work maps to threads as in grid_gather.
#include "fusefield/grids/grid.cuh"

namespace fusefield {

template <typename T, typename Grid>
struct GridInputGradient {
  static constexpr int min_blocks = 1;
  static constexpr int D = Grid::n_dims, F = Grid::n_features;
  using Corners = typename Grid::Reads;

  struct Args {
    const float* x;
    const float* params;
    const float* upstream;
    float* level_gradients;
    i64 n_samples;
    int stride;
    Level levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const Level level = args.levels[blockIdx.y];
    const int n = args.n_samples, side = threadIdx.x % 2;
    const int i = global_thread_index() / 2, loaded = lesser(i, n - 1);
    const auto cell = Grid::locate(level, Grid::position(args.x, loaded));
    float upstream[F];
#pragma unroll
    for (int f = 0; f < F; ++f) {
      upstream[f] = args.upstream[(level.first_upstream_plane + f) * args.stride + loaded];
    }

    float sums[D] = {};
    const auto fetch = [&](u32 entry) {
      return widen(narrow<T>(Grid::load_entry(args.params, level, entry)));
    };
    Grid::read_side(level, cell, side, fetch, [&](int corner, const auto& features) {
      float dL_dweight = 0.f;
#pragma unroll
      for (int f = 0; f < F; ++f) dL_dweight += upstream[f] * features[f];
#pragma unroll
      for (int d = 0; d < D; ++d) {
        const float term = dL_dweight * Corners::weight(cell, side, corner, d);
        sums[d] += Corners::is_upper(d, side, corner) ? term : -term;
      }
    });
#pragma unroll
    for (int d = 0; d < D; ++d) {
      const float sum = sums[d] + __shfl_xor_sync(all_lanes, sums[d], 1);
      if (side == d % 2 && i < n) {
        args.level_gradients[(blockIdx.y * D + d) * args.stride + i] = sum * cell.slope[d];
      }
    }
  }
};

}  // namespace fusefield
