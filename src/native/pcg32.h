// The PCG32 generator, for initial parameters: tables have hundreds of millions of them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fusefield {

// The generator's state is affine in any earlier one, so a jump of any length is one such map.
struct Jump {
  uint64_t multiplier, increment;

  uint64_t from(uint64_t state) const { return state * multiplier + increment; }
  Jump then(Jump next) const { return {multiplier * next.multiplier, next.from(increment)}; }
};

inline Jump jump_by(uint64_t n_steps) {
  Jump total{1, 0};
  for (Jump power{6364136223846793005u, 3}; n_steps; n_steps /= 2, power = power.then(power)) {
    if (n_steps % 2) total = total.then(power);
  }
  return total;
}

// Writes draws `first`, `first + stride`, ... of the stream for `seed`, each in [0, 1).
inline void draw_uniform(float* draws, size_t count, uint64_t seed, uint64_t first,
                         uint64_t stride) {
  uint64_t state = jump_by(first + 1).from(seed + 3);
  const Jump step = jump_by(stride);
  for (size_t i = 0; i < count; ++i, state = step.from(state)) {
    const uint32_t mixed = ((state >> 18) ^ state) >> 27, rotation = state >> 59;
    const uint32_t word = mixed >> rotation | mixed << (-rotation & 31);
    draws[i] = float(word >> 9) * 0x1p-23f;
  }
}

}  // namespace fusefield
