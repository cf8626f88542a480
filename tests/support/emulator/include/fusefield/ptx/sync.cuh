#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

inline void wait_for_previous_kernel() {}

inline void sync_threads(int id, int n_threads) { emulator::meet_block(id, n_threads, false); }

inline u32 warp_max(u32 value) {
  for (int step = 16; step > 0; step /= 2) {
    value = greater(value, __shfl_xor_sync(emulator::all_lanes, value, step));
  }
  return value;
}

}  // namespace fusefield
