// The activations, each with two derivatives. Only a loss on a Laplacian needs the `third`.
#pragma once

#include "fusefield/ptx/math.cuh"

namespace fusefield {

constexpr float log2_e = 1.4426950408889634f;

struct NoneActivation {
  DEVICE static Taylor at(float x) { return {x, 1.f, 0.f}; }
  DEVICE static float third(float) { return 0.f; }
};

struct ReLUActivation : NoneActivation {
  DEVICE static Taylor at(float x) { return {x < 0 ? 0.f : x, x > 0 ? 1.f : 0.f, 0.f}; }
};

struct LeakyReLUActivation : NoneActivation {
  DEVICE static Taylor at(float x) {
    const float slope = x > 0 ? 1.f : 0.01f;
    return {slope * x, slope, 0.f};
  }
};

struct ExponentialActivation {
  DEVICE static Taylor at(float x) {
    const float y = fast_exp2(log2_e * x);
    return {y, y, y};
  }
  DEVICE static float third(float x) { return at(x).value; }
};

struct SigmoidActivation {
  DEVICE static Taylor at(float x) {
    // Written in e^-|x|, so that the slope keeps its digits where the value is near 1.
    const float small = fast_exp2(-log2_e * fabsf(x)), large = fast_reciprocal(1 + small);
    const float slope = small * large * large;
    return {x < 0 ? small * large : large, slope, slope * copysignf((1 - small) * large, -x)};
  }
  DEVICE static float third(float x) { return at(x).slope * (1 - 6 * at(x).slope); }
};

struct TanhActivation {
  DEVICE static Taylor at(float x) {
    const float small = fast_exp2(-2 * log2_e * fabsf(x)), large = fast_reciprocal(1 + small);
    // Near zero 1 - small cancels, and a fresh grid's features are that near.
    const float y =
        fabsf(x) < 0.03f ? x - x * x * x * (1.f / 3) : copysignf((1 - small) * large, x);
    const float slope = 4 * small * large * large;
    return {y, slope, -2 * y * slope};
  }
  DEVICE static float third(float x) { return at(x).slope * (4 - 6 * at(x).slope); }
};

struct SquareplusActivation {
  DEVICE static Taylor at(float x) {
    const float root = fast_sqrt(fmaf(x, x, 0.04f)), sum = fabsf(x) + root;
    const float y = x < 0 ? 0.02f * fast_reciprocal(sum) : 0.5f * sum;
    const float inverse = fast_reciprocal(root);
    return {y, y * inverse, 0.02f * inverse * inverse * inverse};
  }
  DEVICE static float third(float x) {
    return -3 * x * at(x).curvature * fast_reciprocal(fmaf(x, x, 0.04f));
  }
};

template <u32 BetaBits>
struct SoftplusActivation {
  DEVICE static Taylor at(float x) {
    const float beta = __uint_as_float(BetaBits);
    const float small = fast_exp2(-beta * log2_e * fabsf(x)), large = fast_reciprocal(1 + small);
    const float log =
        small < 0.01f ? small - 0.5f * small * small : fast_log2(1 + small) * (1 / log2_e);
    return {(x < 0 ? 0.f : x) + (1 / beta) * log, x < 0 ? small * large : large,
            beta * small * large * large};
  }
  DEVICE static float third(float x) {
    return __uint_as_float(BetaBits) * at(x).curvature * (1 - 2 * at(x).slope);
  }
};

template <u32 FrequencyBits>
struct SineActivation {
  DEVICE static Taylor at(float sum) {
    const float frequency = __uint_as_float(FrequencyBits), x = frequency * sum;
    const float angle = fmaf(-2 * pi, rintf(x * (0.5f / pi)), x);
    // fast_sin's error is absolute, which would swamp small values.
    const float y = fabsf(x) < 0.03f ? x - x * x * x * (1.f / 6) : fast_sin(angle);
    return {y, frequency * fast_sin(pi / 2 - fabsf(angle)), -frequency * frequency * y};
  }
  DEVICE static float third(float sum) {
    return -__uint_as_float(FrequencyBits) * __uint_as_float(FrequencyBits) * at(sum).slope;
  }
};

struct SiLUActivation {
  DEVICE static Taylor at(float x) {
    const Taylor gate = SigmoidActivation::at(x);
    return {x * gate.value, gate.value + x * gate.slope, 2 * gate.slope + x * gate.curvature};
  }
  DEVICE static float third(float x) {
    return 3 * SigmoidActivation::at(x).curvature + x * SigmoidActivation::third(x);
  }
};

struct GELUActivation {
  DEVICE static Taylor at(float x) {
    // The normal distribution's mass beyond |x|, within 10^-6 of itself: a least-squares fit.
    constexpr float terms[] = {0.776649177f,  -0.845321715f, -0.00583605515f, 0.193863034f,
                               0.0791109502f, 0.63534236f,   1.43611026f,     -3.06232142f};
    const float t = fast_reciprocal(1 + 0.3f * fabsf(x)), exponent = -0.5f * log2_e * x * x;
    float fit = -0.207597286f;
#pragma unroll
    for (int k = 0; k < 8; ++k) fit = fmaf(fit, t, terms[k]);
    // Left to itself, the compiler would fuse these only in kernels that need no slope.
    const float fall = fast_exp2(fmaf(-0.5f * log2_e * x, x, fit));
    const float mass = x < 0 ? t * fall : fmaf(-t, fall, 1);
    const float density = 0.398942280f * fast_exp2(exponent);
    return {x * mass, mass + x * density, 2 * density - x * density * x};
  }
  DEVICE static float third(float x) {
    const float moment = x * 0.398942280f * fast_exp2(-0.5f * log2_e * x * x);
    return x * moment * x - 4 * moment;
  }
};

}  // namespace fusefield
