#pragma once

#include "fusefield/types.cuh"

namespace emulator {

inline float flush(float x) { return fabsf(x) < __FLT_MIN__ ? copysignf(0.f, x) : x; }

}  // namespace emulator

namespace fusefield {

inline float fast_exp2(float x) { return emulator::flush(exp2f(x)); }
inline float fast_log2(float x) { return log2f(emulator::flush(x)); }
inline float fast_sqrt(float x) { return sqrtf(emulator::flush(x)); }
inline float fast_reciprocal(float x) { return emulator::flush(1.f / emulator::flush(x)); }
inline float fast_sin(float x) { return sinf(emulator::flush(x)); }

}  // namespace fusefield
