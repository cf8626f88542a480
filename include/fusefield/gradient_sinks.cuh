// Where a finished parameter gradient goes: into a tensor, or straight into the optimizer.
//
// A sink takes the gradient of a few parameters at a time, and the loss once. `for_each_input`
// names what `take` will read, as (address, bytes per parameter), so that it can be prefetched.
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

  template <typename Visit>
  DEVICE static void for_each_input(const Args& args, i64 index, Visit visit) {
    if (args.accumulate) visit(args.gradient + index, 4);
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

  template <typename Visit>
  DEVICE static void for_each_input(const Args& args, i64 index, Visit visit) {
    Adam::for_each_array(args, index, visit);
  }

  DEVICE static void finish(const Args& args, float* loss, float value) {
    *loss = value;
    Adam::count_step(args);
  }
};

}  // namespace fusefield
