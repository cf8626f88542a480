// One step of an operand in shared memory: `Extent` rows or columns of c by 64 bytes of the sum.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "fusefield/common.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Turing has no cp.async. There a copy is held in registers from its start until it is finished.
constexpr bool copies_through_registers = FUSEFIELD_ARCH < 80;

template <typename Unit>
DEVICE void start_copy_or_clear(void* to, const void* from, bool is_inside, Unit& held) {
  const Unit& source = *static_cast<const Unit*>(from);
  if constexpr (copies_through_registers) {
    held = {};
    if (is_inside) held = source;
  } else if constexpr (sizeof(Unit) == 16) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Unit>::copy(source, *static_cast<Unit*>(to), is_inside);
  } else {
    cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<Unit>::copy(source, *static_cast<Unit*>(to), is_inside);
  }
}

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

  template <int Threads>
  using Held = Vector<u32, 4>[n_rows * n_columns / per_copy / Threads];

  // Starts copying from (first, l) on, of a matrix with `extent` by `k` values. Zeros lie beyond.
  template <int Threads>
  DEVICE void start(Held<Threads>& held, const T* matrix, int stride, int extent, int k, int first,
                    int l) {
    const int top = (Transposed ? l : first) + first_row<Threads>();
    const int left = (Transposed ? first : l) + first_column();
    const int rows_left = (Transposed ? k : extent) - top;
    const int columns_left = (Transposed ? extent : k) - left;
    const T* const corner = matrix + u64(u32(top)) * u32(stride) + u32(left);
    for_each_copy<Threads>([&](int i, T* to, int row, int column) {
      start_copy_or_clear(to, corner + u32(row * stride) + column,
                          row < (column < columns_left ? rows_left : 0), held[i]);
    });
  }

  template <int Threads>
  DEVICE void finish(const Held<Threads>& held) {
    for_each_copy<Threads>(
        [&](int i, T* to, int, int) { store_vector(reinterpret_cast<u32*>(to), held[i]); });
  }

  // Asks the L2 cache for a later step, 64 bytes by each of `Extent` threads.
  DEVICE static void prefetch(const T* matrix, int stride, int extent, int k, int first, int l) {
    constexpr int across = n_columns / depth;
    const int row = (Transposed ? l : first) + threadIdx.x / across;
    const int column = (Transposed ? first : l) + threadIdx.x % across * depth;
    if (threadIdx.x < Extent && row < (Transposed ? k : extent) &&
        column < (Transposed ? extent : k)) {
      prefetch_to_l2(matrix + u64(u32(row)) * u32(stride) + u32(column));
    }
  }

 private:
  // So many threads copy side by side: the largest power of two that divides a row.
  static constexpr int n_abreast = n_columns / per_copy & -(n_columns / per_copy);

  template <int Threads>
  DEVICE static u32 first_row() {
    return threadIdx.x % Threads / n_abreast;
  }

  DEVICE static u32 first_column() { return threadIdx.x % n_abreast * per_copy; }

  // Calls visit(number, target, row, column), where the last two count from the thread's first.
  template <int Threads, typename Visit>
  DEVICE void for_each_copy(Visit visit) {
    constexpr int height = Threads / n_abreast, width = n_abreast * per_copy;
    static_assert(n_rows % height == 0 && (is_padded || height % (4 * Run) == 0));
    T* const own = const_cast<T*>(cell(place_of(first_row<Threads>()), first_column()));
    T* const first = reinterpret_cast<T*>(as_base_address(reinterpret_cast<char*>(own)));
#pragma unroll
    for (int i = 0; i < n_rows / height * (n_columns / width); ++i) {
      const int row = i % (n_rows / height) * height, column = i / (n_rows / height) * width;
      visit(i, first + row * (n_columns + 8 * is_padded) + column, row, column);
    }
  }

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
