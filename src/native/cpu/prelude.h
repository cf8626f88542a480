// The CUDA names that the shared device headers use. Files under twins/ replace those with PTX.
#pragma once

#include <math.h>

#include <cstring>

#define __device__
#define __forceinline__ inline

inline unsigned __float_as_uint(float x) {
  unsigned bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

inline float __uint_as_float(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// Unlike `?:`, this gives the compiler no branch to copy the code after it into.
inline float pick(bool condition, float if_true, float if_false) {
  const unsigned mask = -unsigned(condition);
  return __uint_as_float((__float_as_uint(if_true) & mask) | (__float_as_uint(if_false) & ~mask));
}

inline float __fmul_rn(float a, float b) { return a * b; }

// Like the GPU's, these conversions saturate and turn NaN into 0.
inline int __float2int_rd(float x) {
  const unsigned inside = int(pick(fabsf(x) < 0x1p31f, floorf(x), 0.f));
  return inside | -unsigned(x >= 0x1p31f) >> 1 | unsigned(x <= -0x1p31f) << 31;
}

inline unsigned __float2uint_rd(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? unsigned(x) : 0; }

#include "fusefield/types.cuh"
