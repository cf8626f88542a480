// A loss and its gradient. Threads stride over the elements, each block writes its share of the
// loss, and one block adds the shares.
#include "fusefield/block_sum.cuh"
#include "fusefield/losses.cuh"

namespace fusefield {

template <typename Loss, typename T>
struct EvaluateLoss {
  static constexpr int min_blocks = 1;

  struct Args {
    const T* prediction;
    const float* target;
    const float* pdf;  // may be null
    float* gradient;
    float* shares;
    i64 n_elements;
    i64 width;
  };

  DEVICE static float luminance(const T* row, int width) {
    float sum = 0.f;
    for (int channel = 0; channel < (width >= 6 ? 6 : 3); ++channel) {
      sum += luminance_weight(channel, width) * to_float(row[channel]);
    }
    return sum;
  }

  DEVICE static void run(const Args& args) {
    const float weight = 1.f / float(args.n_elements);
    float sum = 0.f;
    for (i64 i = global_thread_index(); i < args.n_elements; i += i64(gridDim.x) * blockDim.x) {
      const T* row = args.prediction + (i - i % args.width);
      const LossTerm term =
          Loss::evaluate(to_float(args.prediction[i]), args.target[i], args.pdf ? args.pdf[i] : 1.f,
                         Loss::uses_luminance ? luminance(row, int(args.width)) : 0.f);
      sum += term.value;
      args.gradient[i] = term.gradient * weight;
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) args.shares[blockIdx.x] = sum * weight;
  }
};

struct AddLossShares {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* shares;
    float* loss;
    int n_shares;
  };

  DEVICE static void run(const Args& args) {
    const float sum = block_sum(args.shares, args.n_shares);
    if (threadIdx.x == 0) *args.loss = sum;
  }
};

}  // namespace fusefield
