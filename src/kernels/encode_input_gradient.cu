// An encoding's input gradient. `Shares` adjacent lanes sum the columns of one input of one sample.
#include "fusefield/encodings/tree.cuh"

namespace fusefield {

template <typename Encoding, typename Real, typename Upstream, int Shares>
struct EncodeInputGradient {
  static constexpr int min_blocks = 1;

  struct Args {
    Batch batch;
    typename Upstream::Array upstream;
    const float* curvatures;
    float* input_gradient;
  };

  DEVICE static void run(const Args& args) {
    const u32 n_elements = args.batch.n_samples * Encoding::n_inputs;
    if (counts_on_device && blockIdx.x * (blockDim.x / Shares) >= n_elements) return;
    const u32 element = global_thread_index() / Shares, loaded = lesser(element, n_elements - 1);
    const u32 row = loaded / Encoding::n_inputs, share = threadIdx.x % Shares;
    float sum = result_of(Encoding::Tree::template input_gradient<Shares>(
        Encoding::template sample<Real>(args.batch, row, args.curvatures),
        loaded % Encoding::n_inputs, share,
        Upstream::template of<Real>(args.upstream, row, args.batch.stride)));
#pragma unroll
    for (int step = 1; step < Shares; step *= 2) sum += __shfl_xor_sync(all_lanes, sum, step);
    if (share == 0 && element < n_elements) args.input_gradient[element] = sum;
  }
};

}  // namespace fusefield
