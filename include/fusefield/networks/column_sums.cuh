// The sums over samples of a stash's columns: the gradient of biases.
//
// A product with ones sums 64 columns, 16 for each of the group's warps, into one of the 8 columns
// of its result. Four registers therefore serve eight such turns.
#pragma once

#include "fusefield/dual.cuh"
#include "fusefield/networks/tiles.cuh"

namespace fusefield {

// `ByGroup` uses wgmma, inside add_outer_products. That reads the ones from shared memory, and
// needs whole turns, so the last may overlap the one before.
template <typename T, typename Real, int Columns, bool ByGroup = false>
class ColumnSums {
  static constexpr int n_turns = ceil_div(Columns, 64);

 public:
  static constexpr int n_values = 4 * ceil_div(n_turns, 8);
  float values[greater(n_values, 1)];

  static constexpr int ones_bytes = ByGroup * lesser(n_turns, 8) * 2 * block_bytes;

  // For each turn a block for the threads' first rows and one for their second.
  DEVICE static void write_ones(char* ones) {
    for (int i = threadIdx.x % group_threads; i < ones_bytes / 2; i += group_threads) {
      const bool counts = !(is_dual<Real> && i / 64 % 2);
      reinterpret_cast<T*>(ones)[i] = from_float<T>(counts && i % 8 == i / 128);
    }
  }

  DEVICE void add(Blocked<tile_rows> stash, const char* ones = nullptr) {
    if constexpr (ByGroup) {
      add_by_group(stash, ones);
    } else {
      add_by_warp(stash);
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
      const int turn = v / 4 * 8 + column_of_pair(0) + v % 2;
      const int column = first_column(turn) + row_of_pair(v / 2);
      if (column < 64 * turn || column >= n_columns) continue;
      sums[column] = values[v];
      magnitude += fabsf(values[v]);
    }
    return magnitude;
  }

 private:
  DEVICE static int first_column(int turn) {
    return ByGroup ? lesser(64 * turn, Columns - 64) : 64 * turn;
  }

  DEVICE void add_by_group(Blocked<tile_rows> stash, const char* ones) {
#if FUSEFIELD_ARCH == 90
    const u64 a = operand_descriptor(stash.bytes, block_bytes, stash.column_stride);
    const u64 b = operand_descriptor(ones, block_bytes, block_bytes);
#pragma unroll
    for (int turn = 0; turn < n_turns; ++turn) {
#pragma unroll
      for (int k = 0; k < tile_rows / 8; k += 2) {
        const int offset = k * block_bytes + first_column(turn) / 8 * stash.column_stride;
        wgmma_outer<T, 8>(values + turn / 8 * 4, advance_descriptor(a, offset),
                          advance_descriptor(b, turn % 8 * 2 * block_bytes));
      }
    }
#endif
  }

  DEVICE void add_by_warp(Blocked<tile_rows> stash) {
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
};

}  // namespace fusefield
