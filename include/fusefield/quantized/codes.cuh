// The two kinds of 8-bit code.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/ptx/int8.cuh"

namespace fusefield {

// `pack` takes four values to their nearest codes, and saturates. `pack_shares` does the same for
// shares of the largest code, from 0 to 1.
struct Int8Codes {
  static constexpr float largest = 127;

  DEVICE static float decode(signed char code) { return code; }

  DEVICE static u32 pack(const Vector<float, 4>& values) {
    Vector<float, 4> shares;
#pragma unroll
    for (int i = 0; i < 4; ++i) shares[i] = __saturatef(fmaf(values[i], 1.f / 254, 0.5f));
    return round(shares, 254, -127);
  }

  DEVICE static u32 pack_shares(const Vector<float, 4>& shares) { return round(shares, 127, 0); }

 private:
  // Into the low byte of 1.5 * 2^23. A conversion instruction would run at a fraction of the rate.
  DEVICE static u32 round(const Vector<float, 4>& shares, float range, float lowest) {
    const auto at = [&](int i) {
      return __float_as_uint(fmaf(shares[i], range, 12582912 + lowest));
    };
    return pack_bytes(at(0), at(1), at(2), at(3));
  }
};

struct Float8Codes {
  static constexpr float largest = 448;

  // e4m3 is the top of a float16 whose exponent has one bit less.
  DEVICE static float decode(signed char code) {
    return 256 * to_float(half{u16((code & 0x80) << 8 | (code & 0x7f) << 7)});
  }

#if FUSEFIELD_ARCH >= 89
  DEVICE static u32 pack(const Vector<float, 4>& values) {
    return pack_float8(values[0], values[1], values[2], values[3]);
  }

  DEVICE static u32 pack_shares(const Vector<float, 4>& shares) {
    return pack(
        {largest * shares[0], largest * shares[1], largest * shares[2], largest * shares[3]});
  }
#endif
};

}  // namespace fusefield
