// The gradient of a run of one level's entries, summed in shared memory and handed to a sink from
// there. With an optimizer as the sink, it never exists in global memory.
#pragma once

#include "fusefield/gradient_sinks.cuh"
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/grids/grid.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Tables start and end at multiples of `Alignment` parameters.
template <int F, int Alignment, int MaxEntries>
struct Slice {
  static constexpr int in_flight = 2;
  const ExactSums sums = {shared_memory<int>() + 32, MaxEntries * F};

  // Clears the sums, and returns the largest of all threads' values. Includes one barrier.
  DEVICE u32 begin(u32 value) const {
    sums.clear();
    return block_max(value, shared_memory<u32>());
  }

  // Features lie apart, so that each atomic instruction can use all banks.
  DEVICE static u32 index(u32 entry, u32 feature) { return feature * MaxEntries + entry; }

  template <typename Sink>
  DEVICE void drain(const typename Sink::Args& sink, const Level& level, u32 first_entry,
                    u32 n_entries, int exponent) const {
    __syncthreads();
    const u32 n_params = lesser(level.n_entries - first_entry, n_entries) * F;
    const i64 first_param = level.first_param + i64(first_entry) * F;
    const float unit = ExactSums::unit(exponent);
    const u32 step = Alignment * blockDim.x;
    for (u32 first = Alignment * threadIdx.x; first < n_params; first += in_flight * step) {
      Vector<float, Alignment> gradients[in_flight];
      typename Sink::template Loaded<Alignment> loaded[in_flight];
      bool matters[in_flight];
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const u32 p = first + j * step, read = p < n_params ? p : 0;
#pragma unroll
        for (u32 k = 0; k < Alignment; ++k) {
          gradients[j][k] = sums.total(index((read + k) / F, (read + k) % F)) * unit;
        }
        matters[j] = p < n_params && Sink::matters(sink, gradients[j], false);
        if (matters[j]) loaded[j] = Sink::template load<Alignment>(sink, first_param + p);
      }
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        if (matters[j])
          Sink::take(sink, first_param + first + j * step, gradients[j], loaded[j], false);
      }
    }
  }
};

}  // namespace fusefield
