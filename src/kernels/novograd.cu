// Novograd in three launches. blockIdx.y is the layer, and a row of blocks strides over it.
#include "fusefield/block_sum.cuh"
#include "fusefield/optimizers/math.cuh"

namespace fusefield {

struct NovogradArgs {
  const int* enabled;  // null means yes
  float* params;
  const float* gradient;
  const i64* n_steps;  // not yet counting this one
  const float* rate;
  float* first_moments;
  float* second_moments;  // one per layer; negative until it has been measured
  const i64* layer_bounds;
  float* shares;
  int n_shares;
  Beta beta1, beta2;
  float epsilon;
  WeightDecay decay;

  DEVICE bool is_skipped() const { return enabled && !*enabled; }

  template <typename Body>
  DEVICE void for_each_in_layer(Body body) const {
    const i64 end = layer_bounds[blockIdx.y + 1], stride = i64(gridDim.x) * blockDim.x;
    for (i64 i = layer_bounds[blockIdx.y] + global_thread_index(); i < end; i += stride) body(i);
  }
};

struct NovogradKernel {
  static constexpr int min_blocks = 1;
  using Args = NovogradArgs;
};

struct SumSquaredGradients : NovogradKernel {
  DEVICE static void run(const Args& args) {
    if (args.is_skipped()) return;
    float sum = 0.f;
    args.for_each_in_layer([&](i64 i) { sum += args.gradient[i] * args.gradient[i]; });
    sum = block_sum(sum);
    if (threadIdx.x == 0) args.shares[blockIdx.y * args.n_shares + blockIdx.x] = sum;
  }
};

struct UpdateLayerMoments : NovogradKernel {
  DEVICE static void run(const Args& args) {
    if (args.is_skipped()) return;
    const float sum = block_sum(args.shares + blockIdx.y * args.n_shares, args.n_shares);
    if (threadIdx.x != 0) return;
    float& moment = args.second_moments[blockIdx.y];
    moment = moment < 0.f ? sum : args.beta2.mix(moment, sum);
  }
};

struct ApplyNovograd : NovogradKernel {
  DEVICE static void run(const Args& args) {
    if (args.is_skipped()) return;
    const float scale = 1.f / (sqrtf(args.second_moments[blockIdx.y]) + args.epsilon);
    const float rate = *args.rate;
    const bool is_first = *args.n_steps == 0;
    args.for_each_in_layer([&](i64 i) {
      const float normalized = args.gradient[i] * scale, param = args.params[i];
      const float first = is_first ? normalized : args.beta1.mix(args.first_moments[i], normalized);
      args.first_moments[i] = first;
      args.params[i] = args.decay.apply(param, rate) - rate * first;
    });
  }
};

}  // namespace fusefield
