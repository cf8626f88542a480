// A tile's product on the tensor cores, by four warps in a square. float means TF32 here.
#pragma once

#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "fusefield/gemm/operand.cuh"
#include "fusefield/gemm/problem.cuh"
#include "fusefield/ptx/mma.cuh"

namespace fusefield {

// `Atom` is CuTe's mma.sync for 16 x 8 sums over 32 bytes, or one of Turing's smaller ones.
// It is void for a `SplitProduct`.
// A lane's sums come in runs of `Run` adjacent columns, which it can store at once.
template <typename Element, typename Atom, int Width, bool Transposed, int Run>
struct WarpProduct {
  using T = Element;
  using A = Operand<T, tile_height, Transposed>;
  using B = Operand<T, Width, Transposed, Run>;

  static constexpr bool transposed = Transposed, uses_tensor_cores = true;
  static constexpr int width = Width;
  static constexpr int n_threads = 128;
  static constexpr int min_blocks = 2;
  static constexpr int n_sums = tile_height * Width / n_threads;
  static constexpr int down = tile_height / 2 / 16, across = Width / 2 / 8;  // atoms of a warp

  static constexpr int n_columns = 2 * across, run = Run, run_step = 4 * Run;
  static constexpr int n_lanes = 8, lane_step = 4, n_groups = 2;
  DEVICE static int group() { return threadIdx.x / 64; }
  DEVICE static int first_row() { return warp_row() + lane_index() / 4; }
  DEVICE static int first_column() { return warp_column() + run * (lane_index() % 4); }
  DEVICE static int row(int i) { return i / n_columns * 8; }
  DEVICE static int column(int i) { return i % n_columns / run * run_step + i % run; }

  template <typename Sum>
  DEVICE static void multiply(Sum (&sums)[n_sums], const A& a, const B& b) {
#pragma unroll
    for (int l = 0; l < A::depth; l += 2 * A::per_copy) {
      u32 left[down][4], right[across / 2][4];
#pragma unroll
      for (int i = 0; i < down; ++i) load_blocks<true>(left[i], a, 16 * i, l);
#pragma unroll
      for (int j = 0; j < across / 2; ++j) {
        load_blocks<false>(right[j], b, 16 * j, l);
      }
#pragma unroll
      for (int i = 0; i < down * across; ++i) {
        Sum* const top = sums + i / across * 2 * n_columns + i % across * 2;
        issue(top, top + n_columns, left[i / across], right[i % across / 2] + i % 2 * 2);
      }
    }
  }

 protected:
  DEVICE static int warp_row() { return group() * (tile_height / 2); }
  DEVICE static int warp_column() { return threadIdx.x / 32 % 2 * (Width / 2); }

  // Four blocks of 8 by 16 bytes, in the order in which mma.sync takes its left or right operand.
  // `first` counts from the warp's own first row or column.
  template <bool IsLeft, typename Source>
  DEVICE static void load_blocks(u32 (&blocks)[4], const Source& operand, int first, int l) {
    const auto at = [&](int block, int i, int along_sum) {
      const int side = IsLeft ? block % 2 : block / 2, half_of_sum = IsLeft ? block / 2 : block % 2;
      return operand.at((IsLeft ? warp_row() : warp_column()) + 8 * side + i,
                        half_of_sum * A::per_copy + along_sum);
    };
    // Eight rows further down the swizzle is the same, so those distances can be constants.
    constexpr int row_bytes = sizeof(operand.values[0]);
    const int lane = lane_index();
    if constexpr (!Transposed) {
      load_four_blocks<false>(blocks, at(lane / 8, lane % 8, l), first * row_bytes);
    } else if constexpr (sizeof(T) == 2) {
      load_four_blocks<true>(blocks, at(lane / 8, first, lane % 8), l * row_bytes);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        blocks[i] = __float_as_uint(*at(i, first + lane / 4, l + lane % 4));
    }
    if constexpr (is_same<T, float> && !is_same<Atom, void>) {
      for (u32& bits : blocks) bits = round_to_tf32(bits);
    }
  }

  // `c` and `d` are the pairs of sums in the upper and lower 8 rows.
  template <typename Sum>
  DEVICE static void issue(Sum* c, Sum* d, const u32* a, const u32* b) {
    if constexpr (is_same<Atom, cute::SM75_16x8x8_F32F16F16F32_TN>) {
      Atom::fma(c[0], c[1], d[0], d[1], a[0], a[1], b[0], c[0], c[1], d[0], d[1]);
      Atom::fma(c[0], c[1], d[0], d[1], a[2], a[3], b[1], c[0], c[1], d[0], d[1]);
    } else if constexpr (is_same<Atom, cute::SM75_8x8x16_S32S8S8S32_TN>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum* const pair = i % 2 ? d : c;
        Atom::fma(pair[0], pair[1], a[i], b[i / 2], pair[0], pair[1]);
      }
    } else {
      Atom::fma(c[0], c[1], d[0], d[1], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], d[0], d[1]);
    }
  }
};

}  // namespace fusefield
