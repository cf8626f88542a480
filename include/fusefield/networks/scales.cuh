// The powers of two that keep a fused network's deltas and tangents within float16, whatever the
// loss's scale and however much the layers amplify or shrink them. bfloat16 has the range itself.
#pragma once

#include "fusefield/dual.cuh"
#include "fusefield/networks/tiles.cuh"

namespace fusefield {

// A row's largest delta lands in [8, 16). Until its next scale it may grow 2^12-fold, or shrink
// 2^17-fold and still have all its bits.
DEVICE int delta_scale_exponent(int largest_exponent) { return 3 - largest_exponent; }

// The largest of the four threads that share a row.
DEVICE u32 row_max(u32 value) {
  value = greater(value, __shfl_xor_sync(all_lanes, value, 1));
  return greater(value, __shfl_xor_sync(all_lanes, value, 2));
}

// This thread's largest magnitude in one of its two rows, leaving out NaN.
template <int Columns>
DEVICE float largest_in_row(const Sums<Columns>& sums, int row) {
  float largest = 0.f;
#pragma unroll
  for (int v = 0; v < sums.n_values; ++v) {
    if (v / 2 % 2 == row) largest = fmaxf(largest, fabsf(sums.values[v]));
  }
  return largest;
}

template <int Columns>
DEVICE void scale_row(Sums<Columns>& sums, int row, float factor) {
#pragma unroll
  for (int v = 0; v < sums.n_values; ++v) {
    if (v / 2 % 2 == row) sums.values[v] *= factor;
  }
}

// Each sample has its own scale on its way back. A weight gradient sums over samples, so the stash
// holds them in one scale for the whole tile. bfloat16 uses that one throughout.
template <typename T>
class DeltaScales {
 public:
  // `row_exponents` are those of the largest deltas of the thread's two rows.
  DEVICE void set(const int (&row_exponents)[2], int tile_exponent) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      exponents_[row] =
          is_same<T, half> ? lesser(row_exponents[row], tile_exponent) : tile_exponent;
      const float factor = power_of_two(exponents_[row] - tile_exponent);
      to_tile_[row] = pack<half>(factor, factor);
    }
  }

  DEVICE int exponent(int row) const { return exponents_[row]; }

  DEVICE float scale(int pair) const {
    return power_of_two(delta_scale_exponent(exponents_[pair % 2]));
  }

  DEVICE float unit(int pair) const {
    return power_of_two(-delta_scale_exponent(exponents_[pair % 2]));
  }

  DEVICE u32 to_tile_scale(u32 deltas, int pair) const {
    return is_same<T, half> ? multiply_half_pairs(deltas, to_tile_[pair % 2]) : deltas;
  }

 private:
  int exponents_[2];
  u32 to_tile_[2];
};

// Divides the tangents of a layer's sums, in the second row, by the power of two that leaves room
// for their products with the activation's slope and curvature. Returns its exponent, which is
// at least `least`.
template <typename Activation, int Columns>
DEVICE int normalise_tangents(Sums<Columns>& sums, int least) {
  const Taylor steepest = Activation::at(0.f);
  const float gain = fmaxf(fmaxf(fabsf(steepest.curvature), steepest.slope * steepest.slope), 1.f);
  const u32 largest = row_max(magnitude_bits(largest_in_row(sums, 1)));
  // Tangents that all but cancel must not take the deltas, which share their scale, out of float32.
  const int wanted = exponent_of(largest) + exponent_of(magnitude_bits(gain)) - 2;
  const int exponent = greater(largest ? lesser(wanted, 100) : 0, least);
  // Without a branch ptxas starts on all activations at once, and runs out of registers.
  if (warp_max(exponent)) scale_row(sums, 1, power_of_two(-exponent));
  return exponent;
}

}  // namespace fusefield
