// What every kernel needs: fixed-width types, small vectors and the entry point.
// There is no standard library and no CUDA header here, so NVRTC alone compiles it all.
//
// FUSEFIELD_ARCH is the compute capability whose instructions may be used. It can be lower than
// the GPU's own, which is how one GPU tests the code of older ones.
#pragma once

#include "fusefield/ptx/convert.cuh"
#include "fusefield/ptx/sync.cuh"
#include "fusefield/types.cuh"

// A kernel is a struct with `Args`, `static void run(const Args&)` and `min_blocks`, the number of
// blocks that must fit on a multiprocessor.
#define FUSEFIELD_ENTRY(name, Kernel, threads, argument_bytes)                     \
  static_assert(sizeof(Kernel::Args) == argument_bytes, "Args and launch differ"); \
  extern "C" __global__ void __launch_bounds__(threads, Kernel::min_blocks)        \
      name(const __grid_constant__ Kernel::Args args) {                            \
    fusefield::wait_for_previous_kernel();                                         \
    Kernel::run(args);                                                             \
  }

namespace fusefield {

constexpr u32 all_lanes = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % 32; }

DEVICE i64 global_thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(all_lanes, value, step);
  return value;
}

DEVICE float to_float(float value) { return value; }

DEVICE float to_float(half value) { return unpack<half>(value.bits).x; }

template <typename T>
DEVICE T from_float(float value) {
  if constexpr (is_same<T, float>) {
    return value;
  } else {
    return T{u16(pack<T>(value, 0.f))};
  }
}

}  // namespace fusefield
