// Formulas that several optimizers share.
#pragma once

#include "fusefield/ptx/math.cuh"

namespace fusefield {

// NaN stays NaN.
DEVICE float clamp_between(float value, float low, float high) {
  return lesser(high, greater(value, low));
}

// 1 - beta^t for t >= 1. A series serves where the subtraction would cancel.
DEVICE float one_minus_power(float log_beta, float t) {
  const float x = log_beta * t;
  const float series = -x * (1.f + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24))));
  return x > -1.f / 16 ? series : 1.f - fast_exp2(x * 1.44269504f);
}

// The factor of an exponential moving average.
struct Beta {
  float value, logarithm;

  DEVICE float mix(float average, float sample) const {
    return value * average + (1.f - value) * sample;
  }

  // The weight of the t-th sample in the debiased average.
  DEVICE float newest_weight(i64 t) const {
    return t == 1 ? 1.f : (1.f - value) * fast_reciprocal(one_minus_power(logarithm, float(t)));
  }
};

// Moves `average` towards `sample`, and exactly onto it with a weight of 1.
DEVICE float blend(float average, float sample, float weight) {
  return weight == 1.f ? sample : average + weight * (sample - average);
}

struct WeightDecay {
  float relative, absolute;

  DEVICE float apply(float param, float rate) const {
    return param - rate * (relative * param + copysignf(absolute, param));
  }
};

}  // namespace fusefield
