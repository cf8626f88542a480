#pragma once

#include "fusefield/ptx/convert.cuh"
#include "fusefield/ptx/int8.cuh"

namespace fusefield {

inline u32 pack_int8(float a, float b, float c, float d) {
  const auto narrow = [](float x) { return emulator::saturate(rintf(x), -128, 127); };
  return pack_bytes(narrow(a), narrow(b), narrow(c), narrow(d));
}

inline u32 pack_float8_relu(float a, float b, float c, float d) {
  const auto relu = [](float x) { return x < 0.f ? 0.f : x; };
  return pack_float8(relu(a), relu(b), relu(c), relu(d));
}

inline u32 widen_float8(u16 pair) {
  return pack<half>(emulator::float8_to_float(pair & 255), emulator::float8_to_float(pair >> 8));
}

template <bool Cuts>
u32 pack_finite_bfloat16(float low, float high) {
  const auto narrow = [](float x) -> u32 {
    const u32 bits = Cuts && !isnan(x) ? __float_as_uint(x) >> 16 : emulator::float_to_bfloat16(x);
    return bits - ((bits & 0x7fff) == 0x7f80);
  };
  return narrow(low) | narrow(high) << 16;
}

}  // namespace fusefield
