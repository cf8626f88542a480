// Where a finished parameter gradient goes: into a tensor, or straight into the optimizer.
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
  DEVICE static void take(const Args& args, i64 index, Vector<float, N> values, bool) {
    if (args.accumulate) {
      const Vector<float, N> earlier = load_vector<N>(args.gradient + index);
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] += earlier[k];
    }
    store_vector(args.gradient + index, values);
  }

  DEVICE static void finish(const Args& args, float* loss, float value) {
    *loss = args.accumulate ? *loss + value : value;
  }
};

template <typename Adam>
struct ApplyAdam {
  using Args = AdamArgs;

  template <int N>
  DEVICE static void take(const Args& args, i64 index, const Vector<float, N>& values,
                          bool is_matrix) {
    Adam::template update<N>(args, index, values, is_matrix);
  }

  DEVICE static void finish(const Args& args, float* loss, float value) {
    *loss = value;
    Adam::count_step(args);
  }
};

}  // namespace fusefield
