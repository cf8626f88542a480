// The spatial hashes. Each maps a vertex to 32 bits.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

template <u32... Factors>
struct XorHash {
  static constexpr bool xors = true;

  template <int D>
  DEVICE static u32 of(const Vector<u32, D>& vertex) {
    constexpr u32 factors[] = {Factors...};
    u32 hash = 0;
#pragma unroll
    for (int d = 0; d < D; ++d) hash ^= vertex[d] * factors[d];
    return hash;
  }
};

template <u32 Base>
struct BaseConvertHash {
  static constexpr bool xors = false;

  template <int D>
  DEVICE static u32 of(const Vector<u32, D>& vertex) {
    u32 hash = 0;
#pragma unroll
    for (int d = 0; d < D; ++d) hash = (hash + vertex[d]) * Base;
    return hash;
  }
};

// The word of a PCG32 stream whose position is the vertex's coordinates side by side.
struct RngHash {
  static constexpr bool xors = false;

  template <int D>
  DEVICE static u32 of(const Vector<u32, D>& vertex) {
    u64 n_steps = 0;
#pragma unroll
    for (int d = 0; d < D; ++d) n_steps ^= u64(vertex[d]) << (d * (64 / D));

    u64 multiplier = 6364136223846793005, increment = 3;
    u64 state = (1337 + increment) * multiplier + increment;
    for (; n_steps; n_steps /= 2) {
      if (n_steps % 2) state = state * multiplier + increment;
      increment *= multiplier + 1;
      multiplier *= multiplier;
    }
    const u32 word = u32(((state >> 18) ^ state) >> 27), rotation = u32(state >> 59);
    return word >> rotation | word << (-rotation & 31);
  }
};

}  // namespace fusefield
