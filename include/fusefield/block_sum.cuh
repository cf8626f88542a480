// A sum over a block, in an order that never changes.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Once per kernel, with one float of shared memory per warp. Thread 0 gets the result.
DEVICE float block_sum(float value) {
  float* warp_sums = shared_memory<float>();
  value = warp_sum(value);
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x < blockDim.x / 32 ? warp_sums[threadIdx.x] : 0.f);
}

DEVICE float block_sum(const float* values, int n) {
  float sum = 0.f;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += values[i];
  return block_sum(sum);
}

}  // namespace fusefield
