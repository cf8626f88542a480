// Adam for a few neighbouring parameters, callable from any kernel that holds their gradient.
//
// Each parameter counts its own updates, because a table entry that no sample touched is skipped.
#pragma once

#include "fusefield/optimizers/math.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// What differs between matrix parameters and the others.
struct AdamClass {
  int is_optimized;
  int skips_zero_gradients;
  float l2_reg;
  float rate_factor;
};

struct AdamArgs {
  float* params;
  i64* n_steps;
  const float* rate;
  float* first_moments;
  float* second_moments;
  void* n_updates;
  Beta beta1, beta2;
  float epsilon;
  AdamClass matrix, non_matrix;
  WeightDecay decay;
  float max_gradient, max_param;
};

// `Counter` is u16 or int, and saturates. With `Adabound`, `update` reads the step count, so
// `count_step` belongs in a later kernel.
template <typename Counter, bool Decays, bool Clips, bool Adabound>
struct Adam {
  static constexpr int max_updates = is_same<Counter, u16> ? 0xffff : 0x7fffffff;

  template <int N>
  struct Loaded {
    Vector<float, N> params, first, second;
    Vector<Counter, N> n_updates;
    float rate;
  };

  // `index` is a multiple of N, and `args.params` is aligned to N floats.
  template <int N>
  DEVICE static void update(const AdamArgs& args, i64 index, const Vector<float, N>& gradient,
                            bool is_matrix) {
    if (matters(args, gradient, is_matrix))
      take(args, index, gradient, load<N>(args, index), is_matrix);
  }

  // The three steps of `update`, for callers that overlap them.
  template <int N>
  DEVICE static bool matters(const AdamArgs& args, const Vector<float, N>& gradient,
                             bool is_matrix) {
    const AdamClass kind = is_matrix ? args.matrix : args.non_matrix;
    bool has_work = !kind.skips_zero_gradients;
#pragma unroll
    for (int i = 0; i < N; ++i) has_work |= gradient[i] != 0.f;
    return has_work && kind.is_optimized;
  }

  DEVICE static void prefetch(const AdamArgs& args, i64 index) {
    prefetch_to_l2(args.params + index);
    prefetch_to_l2(args.first_moments + index);
    prefetch_to_l2(args.second_moments + index);
    prefetch_to_l2(static_cast<Counter*>(args.n_updates) + index);
  }

  template <int N>
  DEVICE static Loaded<N> load(const AdamArgs& args, i64 index) {
    return {load_vector<N>(args.params + index), load_vector<N>(args.first_moments + index),
            load_vector<N>(args.second_moments + index),
            load_vector<N>(static_cast<Counter*>(args.n_updates) + index), *args.rate};
  }

  template <int N>
  DEVICE static void take(const AdamArgs& args, i64 index, const Vector<float, N>& gradient,
                          Loaded<N> state, bool is_matrix) {
    const AdamClass kind = is_matrix ? args.matrix : args.non_matrix;
    const float rate = state.rate * kind.rate_factor;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (kind.skips_zero_gradients && gradient[i] == 0.f) continue;
      state.n_updates[i] = Counter(lesser<int>(state.n_updates[i], max_updates - 1) + 1);
      update_one(args, rate * debiasing(args, float(state.n_updates[i])),
                 gradient[i] + kind.l2_reg * state.params[i], state.params[i], state.first[i],
                 state.second[i]);
    }
    store_in_one_piece(args.params + index, state.params);
    store_in_one_piece(args.first_moments + index, state.first);
    store_in_one_piece(args.second_moments + index, state.second);
    store_in_one_piece(static_cast<Counter*>(args.n_updates) + index, state.n_updates);
  }

  DEVICE static void count_step(const AdamArgs& args) { ++*args.n_steps; }

  DEVICE static float debiasing(const AdamArgs& args, float n_updates) {
    return fast_sqrt(one_minus_power(args.beta2.logarithm, n_updates)) *
           fast_reciprocal(one_minus_power(args.beta1.logarithm, n_updates));
  }

  // `rate` includes the debiasing.
  DEVICE static void update_one(const AdamArgs& args, float rate, float gradient, float& param,
                                float& first, float& second) {
    if constexpr (Clips) gradient = clamp_between(gradient, -args.max_gradient, args.max_gradient);
    first = args.beta1.mix(first, gradient);
    second = args.beta2.mix(second, gradient * gradient);
    float step_size = rate * fast_reciprocal(fast_sqrt(second) + args.epsilon);
    if constexpr (Adabound) {
      const float progress = (1.f - args.beta2.value) * float(*args.n_steps + 1);
      step_size = clamp_between(step_size, 0.1f * progress * fast_reciprocal(progress + 1.f),
                                0.1f + 0.1f * fast_reciprocal(progress));
    }
    if constexpr (Decays) param = args.decay.apply(param, rate);
    param -= step_size * first;
    if constexpr (Clips) param = clamp_between(param, -args.max_param, args.max_param);
  }
};

}  // namespace fusefield
