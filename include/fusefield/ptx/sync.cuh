// Ordering between kernels and among the threads of a block.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

// From compute capability 9.0 on, kernels are launched while their predecessor still runs, which
// hides the launch latency. No global memory may be touched before this call.
DEVICE void wait_for_previous_kernel() {
#if FUSEFIELD_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A barrier among `n_threads` threads, whole warps. `id` is from 1 to 15.
DEVICE void sync_threads(int id, int n_threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(n_threads) : "memory");
}

DEVICE u32 warp_max(u32 value) {
#if FUSEFIELD_ARCH >= 80
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
#else
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    value = greater(value, __shfl_xor_sync(0xffffffff, value, step));
  }
#endif
  return value;
}

}  // namespace fusefield
