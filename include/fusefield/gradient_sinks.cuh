// Where a finished parameter gradient goes: into a tensor, or straight into the optimizer.
//
// A sink takes the gradient of N parameters at a time, if it `matters`. `load` comes first and on
// its own, so that a caller can have several in flight. `finish` takes the loss, once.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/optimizers/adam.cuh"

namespace fusefield {

struct StoreGradient {
  struct Args {
    float* gradient;
    i64 accumulate;  // set for all but the first chunk of a large batch
  };

  template <int N>
  using Loaded = Vector<float, N>;

  template <int N>
  DEVICE static bool matters(const Args& args, const Vector<float, N>& gradient, bool) {
    bool is_zero = true;
#pragma unroll
    for (int k = 0; k < N; ++k) is_zero &= gradient[k] == 0.f;
    return !(args.accumulate && is_zero);
  }

  template <int N>
  DEVICE static Loaded<N> load(const Args& args, i64 index) {
    return args.accumulate ? load_vector<N>(args.gradient + index) : Loaded<N>{};
  }

  template <int N>
  DEVICE static void take(const Args& args, i64 index, const Vector<float, N>& gradient,
                          Loaded<N> sum, bool) {
#pragma unroll
    for (int k = 0; k < N; ++k) sum[k] += gradient[k];
    store_in_one_piece(args.gradient + index, sum);
  }

  DEVICE static void finish(const Args& args, float* loss, float value) {
    *loss = args.accumulate ? *loss + value : value;
  }
};

template <typename Adam>
struct ApplyAdam : Adam {
  using Args = AdamArgs;

  DEVICE static void finish(const Args& args, float* loss, float value) {
    *loss = value;
    Adam::count_step(args);
  }
};

}  // namespace fusefield
