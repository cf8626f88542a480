// A tile's product in true float32, by 16 x 16 threads. b is always transposed.
//
// A thread has 4 adjacent rows and 4 adjacent columns out of every 64. It reads both operands 16
// bytes at a time, and a warp of 4 x 8 threads reads no more than 128 different bytes at once.
#pragma once

#include "fusefield/gemm/operand.cuh"
#include "fusefield/gemm/problem.cuh"

namespace fusefield {

// Like an Operand, but transposed on its way in. Vectors along the summed axis would put the
// factors of all products of a step in one bank of registers.
struct TurnedOperand {
  static constexpr int depth = 16;

  alignas(16) float values[depth][tile_height + 4];

  DEVICE const float* at(int i, int l) const { return &values[l][i]; }

  template <int Threads>
  using Held = float[tile_height / (Threads / 8)][depth / 8];

  template <int Threads>
  DEVICE void start(Held<Threads>& held, const float* matrix, int stride, int extent, int k,
                    int first, int l) {
    const int top = threadIdx.x / 8, left = threadIdx.x % 8;
    const int rows_left = l < k ? extent - first - top : 0;
    // Unsigned offsets take fewer instructions, and these run in the innermost loop.
    const float* const corner = matrix + i64(first + top) * stride + left + u32(l);
    for_each_copy<Threads>(held, [&](float& own, float& to, int row, int column) {
      start_copy_or_clear(&to, corner + u32(row * stride) + column, row < rows_left, own);
    });
  }

  template <int Threads>
  DEVICE void finish(Held<Threads>& held) {
    for_each_copy<Threads>(held, [](float own, float& to, int, int) { to = own; });
  }

 private:
  template <int Threads, typename Visit>
  DEVICE void for_each_copy(Held<Threads>& held, Visit visit) {
#pragma unroll
    for (int row = 0; row < tile_height; row += Threads / 8) {
#pragma unroll
      for (int column = 0; column < depth; column += 8) {
        visit(held[row / (Threads / 8)][column / 8],
              values[threadIdx.x % 8 + column][threadIdx.x / 8 + row], row, column);
      }
    }
  }
};

template <int Width, bool Transposed>
struct ThreadProduct {
  using T = float;
  using A = cute::conditional_t<Transposed, Operand<T, tile_height, true>, TurnedOperand>;
  using B = Operand<T, Width, true>;

  static constexpr bool transposed = Transposed, uses_tensor_cores = false;
  static constexpr int width = Width;
  static constexpr int n_threads = 256;
  static constexpr int min_blocks = Width <= 128 ? 2 : 1;
  static constexpr int down = 8, across = Width / 16;
  static constexpr int n_sums = down * across;

  static constexpr int n_columns = across, run = 4, run_step = 64;
  static constexpr int n_lanes = 4, lane_step = 2, n_groups = 4;
  DEVICE static int group() { return threadIdx.x / 64; }
  DEVICE static int first_row() { return 4 * (group() * 4 + lane_index() / 2 % 4); }
  DEVICE static int first_column() {
    return 4 * (threadIdx.x / 32 % 2 * 8 + lane_index() / 8 * 2 + lane_index() % 2);
  }
  DEVICE static int row(int i) { return i / across / 4 * 64 + i / across % 4; }
  DEVICE static int column(int i) { return i % across / 4 * 64 + i % 4; }

  DEVICE static void multiply(float (&sums)[n_sums], const A& a, const B& b) {
#pragma unroll
    for (int l = 0; l < A::depth; ++l) {
      Vector<float, 4> left[down / 4], right[across / 4];
#pragma unroll
      for (int i = 0; i < down / 4; ++i) left[i] = load_vector<4>(a.at(first_row() + 64 * i, l));
#pragma unroll
      for (int j = 0; j < across / 4; ++j) {
        right[j] = load_vector<4>(b.at(first_column() + 64 * j, l));
      }
#pragma unroll
      for (int step = 0; step < n_sums; ++step) {
        // Back and forth, so that each product shares a register with the one before.
        const int j = step / down, i = j % 2 ? down - 1 - step % down : step % down;
        float& sum = sums[i * across + j];
        sum = fmaf(left[i / 4][i % 4], right[j / 4][j % 4], sum);
      }
    }
  }
};

}  // namespace fusefield
