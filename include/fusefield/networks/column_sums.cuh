// The sums over samples of a stash's columns: the gradient of biases.
//
// A product with ones sums 16 columns into one of the 8 columns of its result, so four registers
// serve eight such patches. Patches are dealt to the group's warps. A lone one may be split
// `ByRows` instead, so that three warps need not wait for the fourth.
#pragma once

#include "fusefield/dual.cuh"
#include "fusefield/networks/tiles.cuh"

namespace fusefield {

template <typename T, typename Real, int Columns, bool ByRows = false>
class ColumnSums {
  static_assert(!ByRows || Columns == 16);
  static constexpr int n_turns = ceil_div(Columns, 64);

 public:
  static constexpr int n_values = 4 * ceil_div(n_turns, 8);
  float values[greater(n_values, 1)];

  DEVICE void add(Blocked<tile_rows> stash) {
    const int lane = lane_index();
    const int column = ByRows ? 0 : 16 * warp_in_group(), block = ByRows ? 2 * warp_in_group() : 0;
    const char* row = stash.from_column(column + lane / 8 % 2 * 8).bytes +
                      (block + lane / 16) * block_bytes + lane % 8 * 16;
#pragma unroll
    for (int turn = 0; turn < n_turns; ++turn) {
      if (64 * (turn + 1) > Columns && 64 * turn + column >= Columns) continue;
      const u32 ones = lane / 4 == turn % 8 ? pack<T>(1.f, 1.f) : 0;
      const u32 selector[2] = {ones, is_dual<Real> ? 0 : ones};  // biases have no tangent
#pragma unroll
      for (int k = 0; k < (ByRows ? 2 : tile_rows / 8); k += 2) {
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

  DEVICE void scale_columns(int begin, int end, float factor) {
#pragma unroll
    for (int v = 0; v < n_values; ++v) {
      const int column = ByRows ? 0 : column_of(v);
      values[v] *= begin <= column && column < end ? factor : 1.f;
    }
  }

  // Call before `store`. `own` is this thread's place in `n_values` rows of shared memory.
  DEVICE void join_warps(float* own, int barrier) {
    if constexpr (ByRows) {
#pragma unroll
      for (int v = 0; v < n_values; ++v) own[v * group_threads] = values[v];
      sync_threads(barrier, group_threads);
      if (warp_in_group() > 0) return;
#pragma unroll
      for (int v = 0; v < n_values; ++v) {
        const float* first = own + v * group_threads;
        values[v] += first[32] + first[64] + first[96];
      }
    }
  }

  // Stores the first `n_columns` sums, and returns the sum of this thread's magnitudes.
  DEVICE float store(float* sums, int n_columns = Columns) const {
    float magnitude = 0.f;
#pragma unroll
    for (int v = 0; v < n_values; ++v) {
      if (column_of(v) >= n_columns) continue;
      sums[column_of(v)] = values[v];
      magnitude += fabsf(values[v]);
    }
    return magnitude;
  }

 private:
  DEVICE static int column_of(int v) {
    const int turn = v / 4 * 8 + column_of_pair(0) + v % 2;
    return 64 * turn + row_of_pair(v / 2);
  }
};

}  // namespace fusefield
