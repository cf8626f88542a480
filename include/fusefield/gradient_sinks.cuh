// Where a finished parameter gradient goes: into a tensor, or straight into the optimizer.
//
// A sink takes the gradient of N parameters at a time, if it `matters`. `load` comes first and on
// its own, so that a caller can have several in flight, and `prefetch` may ask for a cache line of
// that earlier still. `finish` takes the loss, once. Unless a sink `admits` its `verdicts`, which
// whole warps load early, it gets nothing but the loss.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/optimizers/adam.cuh"
#include "fusefield/verdicts.cuh"

namespace fusefield {

struct StoreGradient {
  struct Args {
    float* gradient;
    i64 accumulate;  // set for all but the first chunk of a large batch
  };

  template <int N>
  using Loaded = Vector<float, N>;

  DEVICE static Verdicts::Share verdicts(const Args&) { return {}; }
  DEVICE static bool admits(Verdicts::Share) { return true; }

  template <int N>
  DEVICE static bool matters(const Args& args, const Vector<float, N>& gradient, bool) {
    bool is_zero = true;
#pragma unroll
    for (int k = 0; k < N; ++k) is_zero &= gradient[k] == 0.f;
    return !(args.accumulate && is_zero);
  }

  DEVICE static void prefetch(const Args& args, i64 index) {
    if (args.accumulate) prefetch_to_l2(args.gradient + index);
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

  DEVICE static void finish(const Args& args, float* loss, float value, bool) {
    *loss = args.accumulate ? *loss + value : value;
  }
};

template <typename Adam>
struct ApplyAdam : Adam {
  struct Args : AdamArgs {
    Verdicts verdicts;
    StepStatus* status;  // may be null
  };

  DEVICE static Verdicts::Share verdicts(const Args& args) { return args.verdicts.load(); }
  DEVICE static bool admits(Verdicts::Share verdicts) { return verdicts.are_all_finite(); }

  DEVICE static void finish(const Args& args, float* loss, float value, bool is_admitted) {
    *loss = value;
    if (is_admitted) Adam::count_step(args);
    if (args.status) args.status->note(is_admitted);
  }
};

}  // namespace fusefield
