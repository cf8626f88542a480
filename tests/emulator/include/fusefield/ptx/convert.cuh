#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

template <typename T>
u32 pack(float low, float high) {
  static_assert(is_same<T, half>);
  return emulator::float_to_half(low) | u32(emulator::float_to_half(high)) << 16;
}

template <typename T>
u32 pack_relu(float low, float high) {
  return pack<T>(low < 0.f ? 0.f : low, high < 0.f ? 0.f : high);
}

template <typename T>
Pair unpack(u32 packed) {
  static_assert(is_same<T, half>);
  return {emulator::half_to_float(u16(packed)), emulator::half_to_float(packed >> 16)};
}

template <typename T>
u32 keep_where_positive(u32 packed, u32 signs) {
  const Pair values = unpack<T>(packed), gates = unpack<T>(signs);
  return pack<T>(values.x * float(gates.x > 0.f), values.y * float(gates.y > 0.f));
}

}  // namespace fusefield
