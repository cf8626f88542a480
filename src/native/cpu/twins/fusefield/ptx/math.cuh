// The GPU's special functions, at least as accurate, as series that a compiler can vectorise.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

// The highest power's coefficient comes first.
template <typename... Floats>
DEVICE float polynomial(float x, float highest, Floats... others) {
  ((highest = fmaf(highest, x, others)), ...);
  return highest;
}

DEVICE float fast_exp2(float x) {
  x = pick(x > 128.f, 128.f, pick(x < -127.f, -127.f, x));  // NaN stays NaN
  // The sum's lowest bits are the biased exponent of the nearest power of two.
  constexpr float shift = 0x1.8p23f + 127;
  const float shifted = x + shift, t = (x - (shifted - shift)) * 0.693147181f;
  return polynomial(t, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f) *
         __uint_as_float(__float_as_uint(shifted) << 23);
}

// For finite x above zero, or NaN.
DEVICE float fast_log2(float x) {
  const int exponent = int(__float_as_uint(x) - __float_as_uint(0.707106781f)) >> 23;
  const float near_one = __uint_as_float(__float_as_uint(x) - (u32(exponent) << 23));
  const float s = (near_one - 1) / (near_one + 1);
  const float series = s * polynomial(s * s, 1.f / 9, 1.f / 7, 1.f / 5, 1.f / 3, 1.f);
  return fmaf(2.88539008f, series, float(exponent)) + 0.f * x;
}

DEVICE float fast_sqrt(float x) { return sqrtf(x); }

DEVICE float fast_reciprocal(float x) { return 1.f / x; }

// Accurate for x in [-pi, pi], and bounded beyond.
DEVICE float fast_sin(float x) {
  const float size = pick(fabsf(x) > 3.14159265f, 3.14159265f, fabsf(x));
  const float t = copysignf(lesser(3.14159265f - size, size), x);
  return t *
         polynomial(t * t, -1.f / 39916800, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f);
}

}  // namespace fusefield
