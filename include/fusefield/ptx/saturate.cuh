// Conversions that stop at the ends of their type's range. The first value takes the lowest place.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

// To the nearest int8. From compute capability 8.6 on this is two instructions, even with a ReLU.
DEVICE u32 pack_int8(float a, float b, float c, float d) {
  u32 packed;
  asm("{.reg .s32 a, b, c, d; .reg .b32 upper;"
      " cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      " cvt.pack.sat.s8.s32.b32 upper, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, upper;}"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

#if FUSEFIELD_ARCH >= 89
// pack_float8, with zeros for negative values.
DEVICE u32 pack_float8_relu(float a, float b, float c, float d) {
  u32 packed;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.relu.e4m3x2.f32 l, %2, %1;"
      " cvt.rn.satfinite.relu.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

// Two float8 as two float16.
DEVICE u32 widen_float8(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
#endif

#if FUSEFIELD_ARCH >= 80
// Rounds to nearest, or if `Cuts` towards zero. Inf becomes the largest number, and NaN stays NaN.
template <bool Cuts>
DEVICE u32 pack_finite_bfloat16(float low, float high) {
  u32 packed;
  if constexpr (Cuts) {
    asm("cvt.rz.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  }
  return packed;
}
#endif

}  // namespace fusefield
