// The part of every optimizer that treats each parameter alike, as small functors.
//
// A functor's members are its arguments. `apply<N>(i)` serves parameters i to i + N - 1.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/optimizers/adam.cuh"
#include "fusefield/verdicts.cuh"

namespace fusefield {

struct Functor {
  // False if this step has nothing to do.
  DEVICE bool is_due() const { return true; }

  template <int N>
  DEVICE void apply(i64) const {}

  // Run by one thread, at any time: it must not write what `is_due` or `apply` reads.
  DEVICE void once() const {}
};

// target[i] = function(target[i], source[i]) for N values.
template <int N, typename Function>
DEVICE void combine(float* target, const float* source, Function function) {
  auto targets = load_vector<N>(target);
  const auto sources = load_vector<N>(source);
#pragma unroll
  for (int i = 0; i < N; ++i) targets[i] = function(targets[i], sources[i]);
  store_vector(target, targets);
}

struct CountStep : Functor {
  i64* n_steps;

  DEVICE void once() const { ++*n_steps; }
};

template <typename Rule, bool Counts>
struct AdamStep : Functor {
  AdamArgs args;
  const float* gradient;
  i64 n_matrix_params;

  template <int N>
  DEVICE void apply(i64 i) const {
    if (N > 1 && i < n_matrix_params && n_matrix_params < i + N) {
#pragma unroll 1
      for (i64 j = i; j < i + N; ++j) {
        Rule::update(args, j, load_vector<1>(gradient + j), j < n_matrix_params);
      }
    } else {
      Rule::update(args, i, load_vector<N>(gradient + i), i < n_matrix_params);
    }
  }

  DEVICE void once() const {
    if constexpr (Counts) Rule::count_step(args);
  }
};

struct SgdStep : Functor {
  float* params;
  const float* gradient;
  i64* n_steps;
  const float* rate;
  float l2_reg;

  template <int N>
  DEVICE void apply(i64 i) const {
    combine<N>(params + i, gradient + i,
               [&](float param, float g) { return param - *rate * (g + l2_reg * param); });
  }

  DEVICE void once() const { ++*n_steps; }
};

// Updates the moments, then the non-matrix parameters. For matrices it writes Adam's direction.
struct ShampooMoments : Functor {
  float* params;
  const float* gradient;
  const i64* n_steps;
  const float* rate;
  float* first_moments;
  float* second_moments;
  float* directions;
  i64 n_matrix_params;
  Beta beta1, beta2;
  float epsilon, l2_reg;
  WeightDecay decay;

  template <int N>
  DEVICE void apply(i64 i) const {
    auto values = load_vector<N>(params + i);
    auto first = load_vector<N>(first_moments + i), second = load_vector<N>(second_moments + i);
    const auto gradients = load_vector<N>(gradient + i);
    const float weight1 = beta1.newest_weight(*n_steps + 1);
    const float weight2 = beta2.newest_weight(*n_steps + 1);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float g = gradients[j] + l2_reg * values[j];
      first[j] = blend(first[j], g, weight1);
      second[j] = blend(second[j], g * g, weight2);
      const float direction = first[j] * fast_reciprocal(fast_sqrt(second[j]) + epsilon);
      if (i + j < n_matrix_params) {
        directions[i + j] = direction;
      } else {
        values[j] = decay.apply(values[j], *rate) - *rate * direction;
      }
    }
    store_vector(params + i, values);
    store_vector(first_moments + i, first);
    store_vector(second_moments + i, second);
  }
};

struct EmaStep : Functor {
  const float* params;
  const i64* n_steps;
  float* average;
  Beta decay;

  template <int N>
  DEVICE void apply(i64 i) const {
    const float weight = decay.newest_weight(*n_steps);
    combine<N>(average + i, params + i,
               [&](float mean, float param) { return blend(mean, param, weight); });
  }
};

// The mean of the last `n_samples` parameter vectors, or of all while there are fewer.
struct AverageStep : Functor {
  const float* params;
  const i64* n_steps;
  float* average;
  float* ring;
  i64 ring_stride, n_samples;

  template <int N>
  DEVICE void apply(i64 i) const {
    const i64 t = *n_steps;
    float* slot = ring + t % n_samples * ring_stride + i;
    const auto newest = load_vector<N>(params + i), oldest = load_vector<N>(slot);
    auto mean = load_vector<N>(average + i);
    const float weight = 1.f / float(lesser(t, n_samples));
#pragma unroll
    for (int j = 0; j < N; ++j) {
      mean[j] = t <= n_samples ? blend(mean[j], newest[j], weight)
                               : mean[j] + weight * (newest[j] - oldest[j]);
    }
    store_vector(average + i, mean);
    store_vector(slot, newest);
  }
};

struct LookaheadStep : Functor {
  float* params;
  const i64* n_steps;
  float* slow;
  i64 period;
  float alpha;

  DEVICE bool is_due() const { return *n_steps % period == 0; }

  template <int N>
  DEVICE void apply(i64 i) const {
    const float weight = *n_steps == 0 ? 1.f : alpha;
    auto values = load_vector<N>(params + i);
    const auto anchors = load_vector<N>(slow + i);
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = blend(anchors[j], values[j], weight);
    store_vector(params + i, values);
    store_vector(slow + i, values);
  }
};

struct AccumulateGradient : Functor {
  const float* gradient;
  const i64* n_steps;
  float* mean;
  i64 period;

  template <int N>
  DEVICE void apply(i64 i) const {
    const bool restarts = *n_steps % period == 0;
    const float weight = 1.f / float(period);
    combine<N>(mean + i, gradient + i,
               [&](float sum, float g) { return (restarts ? 0.f : sum) + weight * g; });
  }
};

// Runs in skipped steps too, which must not leave `is_complete` set.
struct CountAccumulated : Functor {
  const int* enabled;
  i64* n_steps;
  int* is_complete;
  i64 period;

  DEVICE void once() const { *is_complete = (!enabled || *enabled) && ++*n_steps % period == 0; }
};

struct DecaySchedule {
  const i64* n_steps;
  i64 start, interval, end;

  DEVICE bool is_due() const {
    return start <= *n_steps && *n_steps <= end && (*n_steps - start) % interval == 0;
  }
};

template <int NRates>
struct DecayRates : Functor {
  DecaySchedule schedule;
  float* earlier;
  float* rates[NRates];
  float base;

  DEVICE bool is_due() const { return schedule.is_due(); }

  DEVICE void once() const {
#pragma unroll
    for (int i = 0; i < NRates; ++i) {
      earlier[i] = *rates[i];
      *rates[i] *= base;
    }
  }
};

// For a step that proved to be skipped only after its decay.
template <int NRates>
struct UndoDecay : Functor {
  DecaySchedule schedule;
  const float* earlier;
  float* rates[NRates];
  const int* was_taken;

  DEVICE bool is_due() const { return !*was_taken && schedule.is_due(); }

  DEVICE void once() const {
#pragma unroll
    for (int i = 0; i < NRates; ++i) *rates[i] = earlier[i];
  }
};

DEVICE bool is_inf_or_nan(float value) { return magnitude_bits(value) >= 0x7f800000; }

struct FindNonFinite : Functor {
  const float* gradient;
  int* found;

  template <int N>
  DEVICE void apply(i64 i) const {
    const auto values = load_vector<N>(gradient + i);
    bool is_bad = false;
#pragma unroll
    for (int j = 0; j < N; ++j) is_bad |= is_inf_or_nan(values[j]);
    if (is_bad) *found = 1;
  }
};

// Follows FindNonFinite, and clears its flag for the next step.
struct JudgeStep : Functor {
  const float* loss;
  int* found;
  StepStatus* status;

  DEVICE void once() const {
    status->note(!*found && !is_inf_or_nan(*loss));
    *found = 0;
  }
};

// Hands JudgeStep's decision on to a ScaledHead, whose pass then makes the final one.
struct ChooseFactor : Functor {
  const float* loss;
  int* found;
  const float* wanted;
  float* factor;

  DEVICE void once() const {
    *factor = *found || is_inf_or_nan(*loss) ? __uint_as_float(0x7fffffff) : *wanted;
    *found = 0;
  }
};

// reference/loss_scale.py explains the rule.
struct AdaptLossScale : Functor {
  struct Scale {
    float value, inverse, limit, n_taken;
  };

  const float* loss;
  const StepStatus* status;
  Scale* scale;
  float steps_to_grow, least_share;

  DEVICE void once() const {
    Scale next = *scale;
    if (status->was_taken && ++next.n_taken >= steps_to_grow) {
      next.n_taken = 0.f;
      if (next.value < next.limit) next.value *= 2.f, next.inverse *= .5f;
    } else if (status->n_skipped_in_a_row > 1 && !is_inf_or_nan(*loss)) {
      if (next.value > next.limit * least_share) next.value *= .5f, next.inverse *= 2.f;
    }
    *scale = next;
  }
};

}  // namespace fusefield
