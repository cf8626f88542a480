// Deltas and tangents are stored times a power of two that follows the data from layer to layer, so
// that neither the loss's scale nor the network's depth takes them out of float16's range.
#pragma once

#include "fusefield/common.cuh"

namespace fusefield {

struct alignas(8) Scale {
  float unit;   // what a stored 1 stands for
  u32 largest;  // magnitude_bits of the largest stored value

  // For values that are stored times 2^shift.
  DEVICE static Scale shifted(u32 true_largest, int shift) {
    return {power_of_two(-shift),
            magnitude_bits(__uint_as_float(true_largest) * power_of_two(shift))};
  }

  DEVICE u32 true_largest() const { return magnitude_bits(unit * __uint_as_float(largest)); }

  // Takes stored values to true ones times 2^shift. The unit of zeros could overflow.
  DEVICE float factor_to(int shift) const { return largest ? unit * power_of_two(shift) : 0.f; }
};

// The power of two that takes `largest` to 2^target. 5 leaves a layer room to amplify by 1000.
// Zeros need no scale, and Inf and NaN must stay what they are.
DEVICE int shift_for(u32 largest, int target = 5) {
  const int exponent = exponent_of(largest);
  return largest == 0 || exponent == non_finite_exponent ? 0 : target - exponent;
}

// The same for true values, at which two matrices can be added or joined.
DEVICE int common_shift(const Scale& a, const Scale& b) {
  return shift_for(greater(a.true_largest(), b.true_largest()));
}

}  // namespace fusefield
