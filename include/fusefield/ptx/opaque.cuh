// Hides a value from the optimizer.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

// A loop that is not unrolled passes its counter through this before an encoding compares it with
// column numbers. Otherwise NVRTC 12.8 and 13.0 may shift the counter to start below zero, test it
// as unsigned, and so end the loop early.
DEVICE int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

}  // namespace fusefield
