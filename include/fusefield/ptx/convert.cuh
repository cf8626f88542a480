// Two 16-bit values in one register, the first in the low half.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

template <typename T>
DEVICE u32 pack(float low, float high) {
  u32 packed;
#if FUSEFIELD_ARCH >= 80
  if constexpr (is_same<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  }
#else
  static_assert(is_same<T, half>);
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(packed)
      : "f"(low), "f"(high));
#endif
  return packed;
}

#if FUSEFIELD_ARCH >= 89
// Four 8-bit values, the first in the lowest byte. They saturate, and NaN stays NaN.
DEVICE u32 pack_float8(float a, float b, float c, float d) {
  u32 packed;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}
#endif

// Negative values become zero. NaN stays NaN.
template <typename T>
DEVICE u32 pack_relu(float low, float high) {
#if FUSEFIELD_ARCH >= 80
  u32 packed;
  if constexpr (is_same<T, half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  }
  return packed;
#else
  u32 packed = pack<T>(low, high);
  asm("{.reg .b32 mask; set.gtu.u32.f16x2 mask, %0, %1; and.b32 %0, %0, mask;}"
      : "+r"(packed)
      : "r"(0));
  return packed;
#endif
}

template <typename T>
DEVICE Pair unpack(u32 packed) {
  Pair pair;
  if constexpr (is_same<T, half>) {
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(packed));
  } else {
    pair = {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
  }
  return pair;
}

// For the tensor cores, which drop the lowest 13 bits.
DEVICE u32 round_to_tf32(u32 bits) {
#if FUSEFIELD_ARCH >= 90
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
#else
  return bits + (fabsf(__uint_as_float(bits)) < 3.4e38f ? 0x1000 : 0);  // NaN must not wrap
#endif
}

DEVICE u32 multiply_half_pairs(u32 a, u32 b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Each half of `packed` where that half of `signs`, which is not negative, is above zero. Else
// zero, or in float16 zero times that half.
template <typename T>
DEVICE u32 keep_where_positive(u32 packed, u32 signs) {
  u32 kept;
  if constexpr (is_same<T, half>) {
    asm("{.reg .b32 gate; set.gt.f16x2.f16x2 gate, %2, %3; mul.f16x2 %0, %1, gate;}"
        : "=r"(kept)
        : "r"(packed), "r"(signs), "r"(0));
  } else {
    // Zero has the same bits in both formats, and only float16 has this instruction before Hopper.
    asm("{.reg .b32 mask; set.neu.u32.f16x2 mask, %2, %3; and.b32 %0, %1, mask;}"
        : "=r"(kept)
        : "r"(packed), "r"(signs), "r"(0));
  }
  return kept;
}

}  // namespace fusefield
