// The activations, each with its derivative.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/ptx/math.cuh"

namespace fusefield {

constexpr float log2_e = 1.4426950408889634f;

struct NoneActivation {
  DEVICE static Tangent at(float x) { return {x, 1.f}; }
};

struct ReLUActivation {
  DEVICE static Tangent at(float x) { return {x < 0 ? 0.f : x, x > 0 ? 1.f : 0.f}; }
};

struct LeakyReLUActivation {
  DEVICE static Tangent at(float x) {
    const float slope = x > 0 ? 1.f : 0.01f;
    return {slope * x, slope};
  }
};

struct ExponentialActivation {
  DEVICE static Tangent at(float x) {
    const float y = fast_exp2(log2_e * x);
    return {y, y};
  }
};

struct SigmoidActivation {
  DEVICE static Tangent at(float x) {
    // Written in e^-|x|, so that the slope keeps its digits where the value is near 1.
    const float small = fast_exp2(-log2_e * fabsf(x)), large = fast_reciprocal(1 + small);
    return {x < 0 ? small * large : large, small * large * large};
  }
};

struct TanhActivation {
  DEVICE static Tangent at(float x) {
    const float small = fast_exp2(-2 * log2_e * fabsf(x)), large = fast_reciprocal(1 + small);
    // Near zero 1 - small cancels, and a fresh grid's features are that near.
    const float y =
        fabsf(x) < 0.03f ? x - x * x * x * (1.f / 3) : copysignf((1 - small) * large, x);
    return {y, 4 * small * large * large};
  }
};

struct SquareplusActivation {
  DEVICE static Tangent at(float x) {
    const float root = fast_sqrt(fmaf(x, x, 0.04f)), sum = fabsf(x) + root;
    const float y = x < 0 ? 0.02f * fast_reciprocal(sum) : 0.5f * sum;
    return {y, y * fast_reciprocal(root)};
  }
};

struct SoftplusActivation {
  DEVICE static Tangent at(float x) {
    const float small = fast_exp2(-10 * log2_e * fabsf(x)), large = fast_reciprocal(1 + small);
    const float log =
        small < 0.01f ? small - 0.5f * small * small : fast_log2(1 + small) * (1 / log2_e);
    return {(x < 0 ? 0.f : x) + 0.1f * log, x < 0 ? small * large : large};
  }
};

struct SineActivation {
  DEVICE static Tangent at(float x) {
    const float angle = fmaf(-2 * pi, rintf(x * (0.5f / pi)), x);
    // fast_sin's error is absolute, which would swamp small values.
    const float y = fabsf(x) < 0.03f ? x - x * x * x * (1.f / 6) : fast_sin(angle);
    return {y, fast_sin(pi / 2 - fabsf(angle))};
  }
};

struct SiLUActivation {
  DEVICE static Tangent at(float x) {
    const Tangent gate = SigmoidActivation::at(x);
    return {x * gate.value, gate.value + x * gate.slope};
  }
};

}  // namespace fusefield
