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

// Like the GPU's, these conversions saturate and turn NaN into 0.
inline int __float2int_rd(float x) {
  const int inside = int(fabsf(x) < 0x1p31f ? floorf(x) : 0.f);
  return x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : inside;
}

inline unsigned __float2uint_rd(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? unsigned(x) : 0; }

#include "fusefield/common.cuh"
