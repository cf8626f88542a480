// Carries the upstream gradient down an encoding's tree, into a float32 plane per grid feature.
//
// A block of 256 threads takes 64 samples and 32 features, and turns them around in shared memory,
// so that lanes run along a row when they read and along a plane when they write.
#include "fusefield/encodings/tree.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

template <typename Encoding, typename Real, typename Upstream>
struct EncodeFeatureGradient {
  static constexpr int min_blocks = 1;

  struct Args {
    Batch batch;
    typename Upstream::Array upstream;
    DualArray<float> planes;
  };

  DEVICE static void run(const Args& args) {
    auto* tile = shared_memory<Real[33]>();  // the odd length spreads a column over all banks
    const int n = args.batch.n_samples, first_sample = 64 * blockIdx.x;
    if (counts_on_device && first_sample >= n) return;
    const int first_feature = 32 * blockIdx.y;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int row = threadIdx.x / 32 + 8 * k, i = lesser(first_sample + row, n - 1);
      tile[row][lane_index()] = Encoding::Tree::feature_gradient(
          Encoding::template sample<Real>(args.batch, i), first_feature + lane_index(),
          Upstream::template of<Real>(args.upstream, i, args.batch.stride));
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int row = threadIdx.x % 64, column = threadIdx.x / 64 + 4 * k;
      if (first_feature + column < Encoding::n_features && first_sample + row < n) {
        args.planes.store((first_feature + column) * args.batch.stride + first_sample + row,
                          tile[row][column]);
      }
    }
  }
};

}  // namespace fusefield
