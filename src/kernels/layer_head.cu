// From upstream gradients to the last layer's deltas, scaled and padded. Without an activation it
// does that to any matrix.
//
// It runs twice on the same grid: the first run finds each block's largest delta, and the second
// stores them all at the scale that follows from those.
#include "fusefield/gemm/rows.cuh"
#include "fusefield/gemm/scale.cuh"
#include "fusefield/networks/activations.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

template <typename T, typename Upstream, typename Activation>
struct LayerHead {
  static constexpr int min_blocks = 1;

  struct Args {
    const Upstream* upstream;
    const float* sums;  // the output activation's inputs, if there is one
    T* deltas;
    u32* largest_of_block;
    Scale* scales;  // that of the deltas, and then some to clear
    SampleCount n_samples;
    u32 n_outputs, n_padded_outputs, n_scales, stores;
  };

  DEVICE static void run(const Args& args) {
    if (args.stores) {
      store(args);
    } else {
      measure(args);
    }
  }

  DEVICE static float delta(const Args& args, u32 i) {
    const float upstream = to_float(args.upstream[i]);
    if constexpr (is_same<Activation, NoneActivation>) return upstream;
    return upstream * Activation::at(args.sums[i]).slope;
  }

  DEVICE static void measure(const Args& args) {
    u32 largest = 0;
    const u32 n_deltas = args.n_samples * args.n_outputs;
#pragma unroll 4
    for (u32 i = global_thread_index(); i < n_deltas; i += gridDim.x * blockDim.x) {
      largest = greater(largest, magnitude_bits(delta(args, i)));
    }
    largest = block_max(largest, shared_memory<u32>());
    if (threadIdx.x == 0) args.largest_of_block[blockIdx.x] = largest;
  }

  DEVICE static void store(const Args& args) {
    const u32 own = threadIdx.x < gridDim.x ? args.largest_of_block[threadIdx.x] : 0;
    const u32 largest = block_max(own, shared_memory<u32>());
    const int shift = shift_for(largest);
    const float factor = power_of_two(shift);
    for (u32 i = threadIdx.x; blockIdx.x == 0 && i < args.n_scales; i += blockDim.x) {
      args.scales[i] = i ? Scale{} : Scale::shifted(largest, shift);
    }

    const u32 n_samples = args.n_samples;
    const u32 n_deltas = rows_of_products(args.n_samples) * args.n_padded_outputs;
    for (u32 i = 8 * global_thread_index(); i < n_deltas; i += 8 * gridDim.x * blockDim.x) {
      const u32 row = i / args.n_padded_outputs, column = i % args.n_padded_outputs;
      Vector<float, 8> deltas = {};
#pragma unroll
      for (u32 j = 0; j < 8; ++j) {
        if (column + j < args.n_outputs && (!counts_on_device || row < n_samples)) {
          deltas[j] = factor * delta(args, row * args.n_outputs + column + j);
        }
      }
      store_vector(args.deltas + i, narrow<T>(deltas));
    }
  }
};

}  // namespace fusefield
