// From the upstream gradient of a product of grids to that of each factor, which is the first times
// all other factors. product.cuh tells how work maps to threads.
#include "fusefield/grids/contributions.cuh"
#include "fusefield/grids/product.cuh"

namespace fusefield {

template <typename Product, typename Real>
struct ProductGradient {
  static constexpr int min_blocks = 1;
  static constexpr int K = Product::n_factors, V = Product::n_own_features;

  struct Args {
    GradientSource source;
    DualArray<float> planes;  // `width` for each factor, of which this launch's come first
    int width;
    typename Product::Tables tables;
  };

  DEVICE static void run(const Args& args) {
    const GradientSource& source = args.source;
    const int i = Product::sample(), first = Product::first_own_feature();
    if (i >= source.n_samples_for(blockIdx.y)) return;
    Vector<Real, V> factors[K];
    Product::template for_each_factor<Real, false>(
        args.tables, source.active, source.x, i,
        [&](int k, auto, const auto& rows) { factors[k] = rows[0]; });
#pragma unroll
    for (int f = 0; f < V; ++f) {
      const int upstream_plane = args.tables.jobs[blockIdx.y].first_upstream_plane + first + f;
      Real earlier[K] = {source.upstream.template load<Real>(upstream_plane * source.stride + i)};
#pragma unroll
      for (int k = 1; k < K; ++k) earlier[k] = earlier[k - 1] * factors[k - 1][f];
      Real later = 1.f;
#pragma unroll
      for (int k = K - 1; k >= 0; --k) {
        const int plane = k * args.width + blockIdx.y * Product::n_lanes * V + first + f;
        args.planes.store(plane * source.stride + i, earlier[k] * later);
        later = later * factors[k][f];
      }
    }
  }
};

}  // namespace fusefield
