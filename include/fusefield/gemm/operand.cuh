// One step of an operand in shared memory: `Extent` rows or columns of c by 64 bytes of the sum.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "fusefield/common.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// A thread's N copies to shared memory. Turing has no cp.async, so there they wait in registers
// from `start` to `finish`, and whatever runs in between hides their latency.
template <typename Unit, int N>
class Copies {
 public:
  DEVICE void start(int i, void* to, const void* from, bool is_inside) {
    const Unit& source = *static_cast<const Unit*>(from);
    targets_[i] = static_cast<Unit*>(to);
    if constexpr (FUSEFIELD_ARCH < 80) {
      held_[i] = {};
      if (is_inside) held_[i] = source;
    } else if constexpr (sizeof(Unit) == 16) {
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Unit>::copy(source, *targets_[i], is_inside);
    } else {
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<Unit>::copy(source, *targets_[i], is_inside);
    }
  }

  DEVICE void finish() const {
#pragma unroll
    for (int i = 0; i < (FUSEFIELD_ARCH < 80 ? N : 0); ++i) *targets_[i] = held_[i];
  }

 private:
  Unit held_[N];
  Unit* targets_[N];
};

// With a `Run` above 2, rows are shuffled so that mma.sync leaves so many adjacent sums in a lane.
template <typename T, int Extent, bool Transposed, int Run = 2>
struct Operand {
  static constexpr int depth = 64 / sizeof(T);
  static constexpr int per_copy = 16 / sizeof(T);
  static constexpr int n_rows = Transposed ? depth : Extent;
  static constexpr int n_columns = Transposed ? Extent : depth;
  static_assert(!Transposed || Run == 2);

  // The rows that a warp reads together must lie in different banks. Where ldmatrix reads them,
  // each row's pieces of 16 bytes swap places. That takes no room, so two blocks fit in 64 KB.
  static constexpr bool is_padded = Transposed && sizeof(T) == 4;
  alignas(16) T values[n_rows][n_columns + 8 * is_padded];

  DEVICE const T* at(int i, int l) const { return Transposed ? cell(l, i) : cell(i, l); }

  // Starts copying from (first, l) on, of a matrix with `extent` by `k` values. Zeros lie beyond.
  template <int Threads>
  DEVICE auto load(const T* matrix, int stride, int extent, int k, int first, int l) {
    const int top = Transposed ? l : first, left = Transposed ? first : l;
    const int rows_left = (Transposed ? k : extent) - top;
    const int columns_left = (Transposed ? extent : k) - left;
    const T* const corner = matrix + u64(u32(top)) * u32(stride) + u32(left);
    constexpr int across = n_columns / per_copy, n_rounds = n_rows * across / Threads;
    static_assert(n_rows * across % Threads == 0);
    Copies<Vector<u32, 4>, n_rounds> copies;
#pragma unroll
    for (int round = 0; round < n_rounds; ++round) {
      const u32 copy = round * Threads + threadIdx.x % Threads;
      const int row = copy / across, column = copy % across * per_copy;
      copies.start(round, const_cast<T*>(cell(place_of(row), column)),
                   corner + u32(row * stride + column), row < rows_left && column < columns_left);
    }
    return copies;
  }

#ifdef X_PREFETCH
  DEVICE static void prefetch(const T* matrix, int stride, int extent, int k, int first, int l) {
    constexpr int across = n_columns / depth;
    const int row = (Transposed ? l : first) + threadIdx.x / across;
    const int column = (Transposed ? first : l) + threadIdx.x % across * depth;
    if (threadIdx.x < Extent && row < (Transposed ? k : extent) &&
        column < (Transposed ? extent : k)) {
      prefetch_to_l2(matrix + u64(u32(row)) * u32(stride) + u32(column));
    }
  }
#endif

 private:
  DEVICE const T* cell(u32 row, u32 column) const {
    const u32 swap = is_padded ? 0 : Transposed ? row % 8 : row / 2 % 4;
    return &values[row][column ^ swap * per_copy];
  }

  // Lane t of a quad gets columns 2t and 2t + 1 of every 8.
  DEVICE static u32 place_of(u32 row) {
    if constexpr (Run == 2) return row;
    return row / (4 * Run) * (4 * Run) + row % Run / 2 * 8 + row / Run % 4 * 2 + row % 2;
  }
};

}  // namespace fusefield
