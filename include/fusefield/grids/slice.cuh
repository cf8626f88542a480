// The gradient of a run of one level's entries, summed in shared memory and handed to a sink from
// there. With an optimizer as the sink, it never exists in global memory.
#pragma once

#include "fusefield/gradient_sinks.cuh"
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/grids/grid.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Tables start and end at multiples of `Alignment` parameters. Of entries that are `Stride` wide,
// a slice has the `F` features from the level's first parameter on.
template <int F, int Stride, int Alignment, int MaxEntries, typename Kind>
struct Slice {
  using TableSums = Kind;
  static_assert(Alignment % F == 0 || F % Alignment == 0);
  static_assert(Stride == F || Alignment <= F);
  static constexpr int in_flight = 2;
  const TableSums sums = {shared_memory<int>() + 32, MaxEntries * F};

  // Clears the sums, and returns the largest of all threads' values. Includes one barrier.
  DEVICE u32 begin(u32 value) const {
    sums.clear();
    return block_max(value, shared_memory<u32>());
  }

  // Features lie apart, so that each atomic instruction can use all banks.
  DEVICE static u32 index(u32 entry, u32 feature) { return int(feature) * MaxEntries + int(entry); }

  // Asks for this thread's share of what `drain` would load if every entry had a gradient.
  template <typename Sink>
  DEVICE static void prefetch(const typename Sink::Args& sink, const Level& level, u32 first_entry,
                              u32 n_entries) {
    const u32 own = 32 * threadIdx.x;
    if (own >= count_params(level, first_entry, n_entries)) return;
    Sink::prefetch(sink, first_param_of(level, first_entry) + spread(own));
  }

  template <typename Sink>
  DEVICE void drain(const typename Sink::Args& sink, const Level& level, u32 first_entry,
                    u32 n_entries, int exponent) const {
    __syncthreads();
    const u32 n_vectors = count_params(level, first_entry, n_entries) / Alignment;
    const i64 first_param = first_param_of(level, first_entry);
    const float unit = TableSums::unit(exponent);
    for (u32 first = threadIdx.x; first < n_vectors; first += in_flight * blockDim.x) {
      Vector<float, Alignment> gradients[in_flight];
      typename Sink::template Loaded<Alignment> loaded[in_flight];
      bool matters[in_flight];
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const u32 v = first + j * blockDim.x, p = spread(Alignment * v);
        gradients[j] = vector_of_totals(lesser(v, n_vectors - 1), unit);
        matters[j] = v < n_vectors && Sink::matters(sink, gradients[j], false);
        if (matters[j]) loaded[j] = Sink::template load<Alignment>(sink, first_param + p);
      }
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const u32 p = spread(Alignment * (first + j * blockDim.x));
        if (matters[j]) Sink::take(sink, first_param + p, gradients[j], loaded[j], false);
      }
    }
  }

 private:
  DEVICE static i64 first_param_of(const Level& level, u32 entry) {
    return level.first_param + i64(entry) * Stride;
  }

  // How far the slice's parameter number `p` lies from its first.
  DEVICE static u32 spread(u32 p) { return Stride == F ? p : p / F * Stride + p % F; }

  DEVICE static u32 count_params(const Level& level, u32 first_entry, u32 n_entries) {
    return lesser(level.n_entries - first_entry, n_entries) * F;
  }

  // The gradient of `Alignment` parameters, from parameter `Alignment * v` on.
  DEVICE Vector<float, Alignment> vector_of_totals(u32 v, float unit) const {
    constexpr int n_entries = greater(Alignment / F, 1), n_features = Alignment / n_entries;
    constexpr u32 per_entry = F / n_features;
    Vector<float, Alignment> gradient;
#pragma unroll
    for (int f = 0; f < n_features; ++f) {
      const u32 run = index(0, v % per_entry * n_features + f) / n_entries + v / per_entry;
      const auto totals = sums.template totals<n_entries>(run);
#pragma unroll
      for (int e = 0; e < n_entries; ++e) gradient[e * n_features + f] = totals[e] * unit;
    }
    return gradient;
  }
};

}  // namespace fusefield
