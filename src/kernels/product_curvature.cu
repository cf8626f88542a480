// As grid_curvature, for a product of grids. product.cuh tells how work maps to threads.
#include "fusefield/grids/contributions.cuh"
#include "fusefield/grids/product.cuh"

namespace fusefield {

template <typename Product>
struct ProductCurvature {
  static constexpr int min_blocks = 1;
  static constexpr int D = Product::n_dims;

  struct Args {
    GradientSource source;
    float* curvatures;
    typename Product::Tables tables;
  };

  DEVICE static void run(const Args& args) {
    const GradientSource& source = args.source;
    const int n = source.n_samples, first = Product::first_own_feature();
    if (int(blockIdx.x * (blockDim.x / Product::n_lanes)) >= n) return;
    const int i = Product::sample(), loaded = lesser(i, n - 1);
    const auto rows =
        Product::template multiply<Dual, true>(args.tables, source.active, source.x, loaded);
    const int first_plane = args.tables.jobs[blockIdx.y].first_upstream_plane + first;
    float sums[D] = {};
#pragma unroll
    for (int f = 0; f < Product::n_own_features; ++f) {
      const float upstream = source.upstream.values[(first_plane + f) * source.stride + loaded];
#pragma unroll
      for (int d = 0; d < D; ++d) sums[d] += upstream * rows[1 + d][f].tangent;
    }
#pragma unroll
    for (int d = 0; d < D; ++d) {
#pragma unroll
      for (int step = 1; step < Product::n_lanes; step *= 2) {
        sums[d] += __shfl_xor_sync(all_lanes, sums[d], step);
      }
      if (first == 0 && i < n)
        args.curvatures[i64(blockIdx.y * D + d) * source.stride + i] = sums[d];
    }
  }
};

}  // namespace fusefield
