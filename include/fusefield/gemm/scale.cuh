// Deltas are stored times a power of two that follows the data from layer to layer, so that neither
// the loss's scale nor the network's depth takes them out of float16's range.
#pragma once

#include "fusefield/common.cuh"

namespace fusefield {

struct alignas(8) DeltaScale {
  float unit;   // what a stored 1 stands for
  u32 largest;  // magnitude_bits of the largest stored delta
};

// The power of two that takes `largest` to 2^5, which leaves a layer room to amplify by 1000.
// Zeros need no scale, and Inf and NaN must stay what they are.
DEVICE int shift_for(u32 largest) {
  const int exponent = exponent_of(largest);
  return largest == 0 || exponent == non_finite_exponent ? 0 : 5 - exponent;
}

}  // namespace fusefield
