// The two kinds of 8-bit code.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/ptx/int8.cuh"
#include "fusefield/ptx/saturate.cuh"

namespace fusefield {

// `pack` takes four values to their nearest codes, and saturates. `pack_relu` also takes negative
// ones to zero, and wants them multiplied by `relu_factor`.
struct Int8Codes {
  template <int N>
  DEVICE static Vector<float, N> decode(const Vector<signed char, N>& codes) {
    Vector<float, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = codes[i];
    return values;
  }

#if FUSEFIELD_ARCH >= 86
  static constexpr float relu_factor = 1;

  DEVICE static u32 pack(const Vector<float, 4>& values) { return round(values, -127); }
  DEVICE static u32 pack_relu(const Vector<float, 4>& values) { return round(values, 0); }

 private:
  DEVICE static u32 round(const Vector<float, 4>& values, float lowest) {
    const auto at = [&](int i) { return fmaxf(values[i], lowest); };
    return pack_int8(at(0), at(1), at(2), at(3));
  }
#else
  static constexpr float relu_factor = 1.f / 127;

  DEVICE static u32 pack(const Vector<float, 4>& values) {
    Vector<float, 4> shares;
#pragma unroll
    for (int i = 0; i < 4; ++i) shares[i] = fmaf(values[i], 1.f / 254, 0.5f);
    return round(shares, 254, -127);
  }

  DEVICE static u32 pack_relu(const Vector<float, 4>& shares) { return round(shares, 127, 0); }

 private:
  // Into the low byte of 1.5 * 2^23. A conversion instruction would run at a fraction of the rate.
  DEVICE static u32 round(const Vector<float, 4>& shares, float range, float lowest) {
    const auto at = [&](int i) {
      return __float_as_uint(fmaf(__saturatef(shares[i]), range, 12582912 + lowest));
    };
    return pack_bytes(at(0), at(1), at(2), at(3));
  }
#endif
};

// The tensor cores take these from compute capability 8.9 on, and no kernel does before.
struct Float8Codes {
#if FUSEFIELD_ARCH >= 89
  static constexpr float relu_factor = 1;

  template <int N>
  DEVICE static Vector<float, N> decode(const Vector<signed char, N>& codes) {
    u16 pairs[ceil_div(N, 2)] = {};
    memcpy(pairs, &codes, N);
    Vector<float, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Pair pair = unpack<half>(widen_float8(pairs[i / 2]));
      values[i] = i % 2 ? pair.y : pair.x;
    }
    return values;
  }

  DEVICE static u32 pack(const Vector<float, 4>& values) {
    return pack_float8(values[0], values[1], values[2], values[3]);
  }

  DEVICE static u32 pack_relu(const Vector<float, 4>& values) {
    return pack_float8_relu(values[0], values[1], values[2], values[3]);
  }
#endif
};

template <typename Codes, int N>
DEVICE Vector<float, N> decode_times(const Vector<signed char, N>& codes, float scale) {
  Vector<float, N> values = Codes::decode(codes);
#pragma unroll
  for (float& value : values.values) value *= scale;
  return values;
}

}  // namespace fusefield
