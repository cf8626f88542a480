// Writes the feature planes of a product of grids, and perhaps their slopes. product.cuh tells how
// work maps to threads.
#include "fusefield/encodings/tree.cuh"
#include "fusefield/grids/product.cuh"

namespace fusefield {

template <typename Product, bool WithSlopes>
struct ProductGather {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* x;
    typename Product::Storage* features;
    float* slopes;
    SampleCount n_samples;
    int stride;
    int n_planes;  // of features, and so of the slopes along each axis
    ActiveLevels active;
    typename Product::Tables tables;
  };

  DEVICE static void run(const Args& args) {
    const int i = Product::sample();
    if (i >= int(args.n_samples)) return;
    const auto rows = Product::template multiply<float, WithSlopes>(args.tables, args.active,
                                                                    {args.x, nullptr}, i);
    const int first = args.tables.jobs[blockIdx.y].first_feature + Product::first_own_feature();
    store_features<1>(args.features, args.stride, first, i, &rows[0]);
#pragma unroll
    for (int axis = 0; axis < (WithSlopes ? Product::n_dims : 0); ++axis) {
      float* planes = args.slopes + i64(axis) * args.n_planes * args.stride;
      store_features<1>(planes, args.stride, first, i, &rows[1 + axis]);
    }
  }
};

}  // namespace fusefield
