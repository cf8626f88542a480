// The encoding's derivative along each sample's direction, for a network's second-order pass:
// float32 planes like those of features, and the power of two that brings each sample's within 1.
#include "fusefield/encodings/tree.cuh"

namespace fusefield {

template <typename Encoding>
struct EncodeTangent {
  static constexpr int min_blocks = 1;

  struct Args {
    Batch batch;
  };

  DEVICE static void run(const Args& args) {
    const Batch& batch = args.batch;
    const int i = global_thread_index();
    if (i >= batch.n_samples) return;
    const auto sample = Encoding::template sample<Dual>(batch, i);
    // A flat table has no tangent, but its gradient still follows the direction.
    u32 largest = 0;
#pragma unroll 4
    for (int input = 0; input < Encoding::n_inputs; ++input) {
      largest = greater(largest, magnitude_bits(0x1p-20f * sample.input(input).tangent));
    }
#pragma unroll 1
    for (int run = 0; run < Encoding::width / 16; ++run) {
      const int first = 16 * opaque(run);
      Vector<Vector<float, 2>, 8> pairs;
#pragma unroll
      for (int k = 0; k < 16; ++k) {
        pairs[k / 2][k % 2] = Encoding::Tree::value(sample, Column(first + k, k)).tangent;
        largest = greater(largest, magnitude_bits(pairs[k / 2][k % 2]));
      }
#pragma unroll
      for (int k = 0; k < 16; k += 2) {
        store_vector(batch.tangents + (first + k) * batch.stride + 2 * i, pairs[k / 2]);
      }
    }
    batch.tangent_exponents[i] = lesser(exponent_of(largest) + 1, 100);
  }
};

}  // namespace fusefield
