#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

template <typename T>
constexpr auto format_of = is_same<T, half>       ? emulator::Format::half
                           : is_same<T, bfloat16> ? emulator::Format::bfloat16
                                                  : emulator::Format::float8;

inline u32 pack_float8(float a, float b, float c, float d) {
  const auto narrow = emulator::float_to_float8;
  return narrow(a) | narrow(b) << 8 | narrow(c) << 16 | u32(narrow(d)) << 24;
}

template <typename T>
u32 pack(float low, float high) {
  static_assert(is_same<T, half> || FUSEFIELD_ARCH >= 80);
  const auto narrow = is_same<T, half> ? emulator::float_to_half : emulator::float_to_bfloat16;
  return narrow(low) | u32(narrow(high)) << 16;
}

template <typename T>
u32 pack_relu(float low, float high) {
  return pack<T>(low < 0.f ? 0.f : low, high < 0.f ? 0.f : high);
}

template <typename T>
Pair unpack(u32 packed) {
  const auto widen = is_same<T, half> ? emulator::half_to_float : emulator::bfloat16_to_float;
  return {widen(u16(packed)), widen(packed >> 16)};
}

inline u32 round_to_tf32(u32 bits) {
  const bool is_finite = (bits & 0x7f800000) != 0x7f800000;
  const u32 half_step = FUSEFIELD_ARCH >= 90 ? 0xfff + (bits >> 13 & 1) : 0x1000;
  return is_finite ? bits + half_step : bits;
}

inline u32 multiply_half_pairs(u32 a, u32 b) {
  const Pair left = unpack<half>(a), right = unpack<half>(b);
  return pack<half>(left.x * right.x, left.y * right.y);
}

template <typename T>
u32 keep_where_positive(u32 packed, u32 signs) {
  const Pair values = unpack<T>(packed), gates = unpack<T>(signs);
  if (is_same<T, bfloat16>)
    return packed & ((gates.x != 0.f) * 0xffffu | (gates.y != 0.f) * 0xffff0000);
  return pack<T>(values.x * float(gates.x > 0.f), values.y * float(gates.y > 0.f));
}

}  // namespace fusefield
