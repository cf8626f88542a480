// What the device headers that the CPU shares need of the real common.cuh.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

constexpr float pi = 3.14159265358979323846f;

struct Taylor {
  float value, slope, curvature;
};

}  // namespace fusefield
