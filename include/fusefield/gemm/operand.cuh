// One step of an operand in shared memory: `Extent` rows or columns of c by 64 bytes of the sum.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "fusefield/common.cuh"

namespace fusefield {

template <typename T, int Extent, bool Transposed>
struct Operand {
  static constexpr int depth = 64 / sizeof(T);
  static constexpr int per_copy = 16 / sizeof(T);
  static constexpr int n_rows = Transposed ? depth : Extent;
  static constexpr int n_columns = Transposed ? Extent : depth;

  // The padding spreads the rows that a warp reads together over all banks.
  alignas(16) T values[n_rows][n_columns + (Transposed ? 8 : per_copy)];

  DEVICE const T* at(int i, int l) const { return Transposed ? &values[l][i] : &values[i][l]; }

  // Starts copying from (first, l) on, of a matrix with `extent` by `k` values. Zeros lie beyond.
  template <int Threads>
  DEVICE void load(const T* matrix, int stride, int extent, int k, int first, int l) {
    const int top = Transposed ? l : first, left = Transposed ? first : l;
    const int rows_left = (Transposed ? k : extent) - top;
    const int columns_left = (Transposed ? extent : k) - left;
    const T* const corner = matrix + u64(u32(top)) * u32(stride) + u32(left);
    constexpr int across = n_columns / per_copy;
    static_assert(n_rows * across % Threads == 0);
#pragma unroll
    for (int round = 0; round < n_rows * across / Threads; ++round) {
      const u32 copy = round * Threads + threadIdx.x % Threads;
      const int row = copy / across, column = copy % across * per_copy;
      copy_or_clear(&values[row][column], corner + u32(row * stride + column),
                    row < rows_left && column < columns_left);
    }
  }

 private:
  DEVICE static void copy_or_clear(T* to, const T* from, bool is_inside) {
    using Bytes = Vector<u32, 4>;
    Bytes& target = *reinterpret_cast<Bytes*>(to);
    const Bytes& source = *reinterpret_cast<const Bytes*>(from);
#if FUSEFIELD_ARCH >= 80
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Bytes>::copy(source, target, is_inside);
#else
    Bytes bytes = {};
    if (is_inside) bytes = source;
    target = bytes;
#endif
  }
};

}  // namespace fusefield
