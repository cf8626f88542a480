// Sums in shared memory that do not depend on the order of their terms.
//
// Only 32-bit integer atomics are native there, so terms are fixed-point numbers. The largest term
// gets 27 bits, which keeps terms 2^-16 as large to well under 1%. A sum that wraps around says so
// in a 16-bit counter, which makes 48 bits in all: enough for 2^20 of the largest terms.
//
// A kernel multiplies its terms by 2^scale_exponent, makes each a `term`, and adds all of them in
// each of `n_passes`, with a barrier in between. It multiplies the totals by `unit`.
#pragma once

#include "fusefield/common.cuh"

namespace fusefield {

// The exponent for terms up to this `magnitude_bits`, with room for their rounding to float16.
DEVICE int exponent_of_terms(u32 magnitude) {
  return exponent_of(magnitude < magnitude_bits(0x1p127f) ? magnitude + (1 << 14) : magnitude);
}

// All sums have one scale, that of the largest term of any.
class ExactSums {
 public:
  using Term = int;
  static constexpr int n_passes = 1;

  // `memory` has 6 bytes per sum, and `n_sums` is a multiple of 8.
  DEVICE ExactSums(int* memory, int n_sums) : low_(memory), wraps_(memory + n_sums), n_(n_sums) {}

  // What to multiply terms by, if all are below 2^(largest_exponent + 1).
  DEVICE static int scale_exponent(int largest_exponent) { return 26 - largest_exponent; }

  // What to multiply totals by. If a term was not finite, no total is.
  DEVICE static float unit(int largest_exponent) {
    if (largest_exponent == non_finite_exponent) return __int_as_float(0x7fffffff);
    return power_of_two(-scale_exponent(largest_exponent));
  }

  DEVICE static int term(float scaled) { return __float2int_rn(scaled); }

  DEVICE void clear() const {
    for (int i = 4 * threadIdx.x; i < n_ + n_ / 2; i += 4 * blockDim.x) {
      store_vector(low_ + i, Vector<int, 4>{});
    }
  }

  // Adds several scaled and rounded terms at once, so that their latencies overlap.
  template <int N>
  DEVICE void add(const u32 (&indices)[N], const int (&terms)[N], int = 0) const {
    u32 values[N], wrapped[N], any_wrapped = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      values[k] = terms[k];
      const u32 before = atomicAdd(low_ + int(indices[k]), int(values[k])),
                after = before + values[k];
      wrapped[k] = (before ^ after) & (values[k] ^ after);
      any_wrapped |= wrapped[k];
    }
    if (int(any_wrapped) >= 0) return;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const int one = indices[k] % 2 ? 1 << 16 : 1;
      if (int(wrapped[k]) < 0) atomicAdd(wraps_ + indices[k] / 2, int(values[k]) < 0 ? -one : one);
    }
  }

  // The `run`-th N sums, in one load.
  template <int N>
  DEVICE Vector<float, N> totals(u32 run) const {
    const auto low = load_vector<N>(low_ + N * run);
    const auto wraps = load_vector<ceil_div(N, 2)>(wraps_ + (N > 1 ? N / 2 * run : run / 2));
    Vector<float, N> result;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const u32 both = wraps[k / 2];
      // A negative count in the low half has borrowed from the high half.
      const int n_wraps = (N * run + k) % 2 ? int(both + 0x8000) >> 16 : int(both << 16) >> 16;
      result[k] = fmaf(float(n_wraps), 0x1p32f, float(low[k]));
    }
    return result;
  }

 private:
  int* low_;
  int* wraps_;
  int n_;
};

// Each sum has the scale of its own largest term, which a first pass finds. That is slower, but
// gives float32's range: no term is lost to a larger one in another sum.
class SeparatelyScaledSums {
 public:
  using Term = float;
  static constexpr int n_passes = 2;

  // `memory` has 10 bytes per sum, and `n_sums` is a multiple of 8.
  DEVICE SeparatelyScaledSums(int* memory, int n_sums)
      : largest_(reinterpret_cast<u32*>(memory)), sums_(memory + n_sums, n_sums), n_(n_sums) {}

  DEVICE static int scale_exponent(int) { return 0; }
  DEVICE static float unit(int) { return 1.f; }
  DEVICE static float term(float value) { return value; }

  DEVICE void clear() const {
    sums_.clear();
    for (int i = 4 * threadIdx.x; i < n_; i += 4 * blockDim.x) {
      store_vector(largest_ + i, Vector<u32, 4>{});
    }
  }

  template <int N>
  DEVICE void add(const u32 (&indices)[N], const float (&terms)[N], int pass) const {
    if (pass == 0) {
#pragma unroll
      for (int k = 0; k < N; ++k) atomicMax(largest_ + indices[k], magnitude_bits(terms[k]));
      return;
    }
    int scaled[N];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const int exponent = ExactSums::scale_exponent(exponent_of(largest_[indices[k]]));
      scaled[k] = ExactSums::term(terms[k] * power_of_two(exponent));
    }
    sums_.add(indices, scaled);
  }

  template <int N>
  DEVICE Vector<float, N> totals(u32 run) const {
    const auto largest = load_vector<N>(largest_ + N * run);
    Vector<float, N> result = sums_.totals<N>(run);
#pragma unroll
    for (int k = 0; k < N; ++k) result[k] *= ExactSums::unit(exponent_of(largest[k]));
    return result;
  }

 private:
  u32* largest_;
  ExactSums sums_;
  int n_;
};

// Calls body(pass) for each of the sums' passes.
template <typename TableSums, typename Body>
DEVICE void for_each_pass(Body body) {
  static_for<TableSums::n_passes>([&](auto pass) {
    if (pass.value > 0) __syncthreads();
    body(pass.value);
  });
}

}  // namespace fusefield
