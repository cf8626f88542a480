// The part of a second-order input gradient that the slopes cannot give: their own derivative along
// the direction, times the upstream gradient. It goes into a plane per level and axis.
// Work maps to threads as in grid_gather.
#include "fusefield/grids/contributions.cuh"

namespace fusefield {

template <typename T, typename Grid>
struct GridCurvature {
  static constexpr int min_blocks = 1;
  static constexpr int D = Grid::n_dims, F = Grid::n_features;

  struct Args {
    GradientSource source;
    const float* params;
    float* curvatures;
    Level levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const Level level = args.levels[blockIdx.y];
    const int n = args.source.n_samples, side = threadIdx.x % 2;
    if (counts_on_device && blockIdx.x * blockDim.x / 2 >= n) return;
    const int i = global_thread_index() / 2, loaded = lesser(i, n - 1);
    Vector<Vector<Dual, 1>, 1 + D> sums = {};
    if (args.source.active.include(blockIdx.y)) {
      float upstream[F];
#pragma unroll
      for (int f = 0; f < F; ++f) {
        upstream[f] = Contributions<Grid, float>::upstream(args.source, level, f, loaded);
      }
      const auto cell = Grid::locate(level, Grid::template position<Dual>(args.source.x, loaded));
      sums = Grid::template interpolate_side<D>(level, cell, side, [&](u32 entry) {
        const auto features = widen(narrow<T>(Grid::load_entry(args.params, level, entry)));
        Vector<float, 1> dL_dweight = {};
#pragma unroll
        for (int f = 0; f < F; ++f) dL_dweight[0] += upstream[f] * features[f];
        return dL_dweight;
      });
    }
#pragma unroll
    for (int d = 0; d < D; ++d) {
      const float own = sums[1 + d][0].tangent, sum = own + __shfl_xor_sync(all_lanes, own, 1);
      if (side == d % 2 && i < n) {
        args.curvatures[i64(blockIdx.y * D + d) * args.source.stride + i] = sum;
      }
    }
  }
};

}  // namespace fusefield
