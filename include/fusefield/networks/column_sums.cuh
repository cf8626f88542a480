// The sums over samples of a stash's columns: the gradient of biases.
//
// A product with ones sums 16 columns into one of the 8 columns of its result, so four registers
// serve eight such patches. Patches are dealt to the group's warps.
#pragma once

#include "fusefield/dual.cuh"
#include "fusefield/networks/tiles.cuh"

namespace fusefield {

template <typename T, typename Real, int Columns>
class ColumnSums {
  static constexpr int n_turns = ceil_div(Columns, 64);

 public:
  static constexpr int n_values = 4 * ceil_div(n_turns, 8);
  float values[greater(n_values, 1)];

  DEVICE void add(Blocked<tile_rows> stash) {
    const int lane = lane_index();
    const char* row = stash.from_column(16 * warp_in_group() + lane / 8 % 2 * 8).bytes +
                      lane / 16 * block_bytes + lane % 8 * 16;
#pragma unroll
    for (int turn = 0; turn < n_turns; ++turn) {
      if (64 * (turn + 1) > Columns && 64 * turn + 16 * warp_in_group() >= Columns) continue;
      const u32 ones = lane / 4 == turn % 8 ? pack<T>(1.f, 1.f) : 0;
      const u32 selector[2] = {ones, is_dual<Real> ? 0 : ones};  // biases have no tangent
#pragma unroll
      for (int k = 0; k < tile_rows / 8; k += 2) {
        u32 patch[4];
        load_four_blocks<true>(patch, row + k * block_bytes + 8 * turn * stash.column_stride);
        mma<T>(values + turn / 8 * 4, patch, selector);
      }
    }
  }

  DEVICE void scale(float factor) {
#pragma unroll
    for (int v = 0; v < n_values; ++v) values[v] *= factor;
  }

  // Stores the first `n_columns` sums, and returns the sum of this thread's magnitudes.
  DEVICE float store(float* sums, int n_columns = Columns) const {
    float magnitude = 0.f;
#pragma unroll
    for (int v = 0; v < n_values; ++v) {
      const int turn = v / 4 * 8 + column_of_pair(0) + v % 2,
                column = 64 * turn + row_of_pair(v / 2);
      if (column >= n_columns) continue;
      sums[column] = values[v];
      magnitude += fabsf(values[v]);
    }
    return magnitude;
  }
};

}  // namespace fusefield
