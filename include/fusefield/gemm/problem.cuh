// A matrix product c(i, j) = sum over l of a(i, l) b(j, l), and its division into tiles.
#pragma once

#include "fusefield/gemm/elements.cuh"
#include "fusefield/gemm/rows.cuh"

namespace fusefield {

// One block's share: `n_steps` consecutive steps along the summed axis, for one tile of c.
struct Tile {
  int index, row, column, split, first_step, n_steps;
};

// An operand is stored with l as its column or, if transposed, as its row. Rows of operands start
// on 16 bytes. c holds an m x n matrix for each split of the summed axis.
struct Problem {
  int m, k, n, n_splits, a_stride, b_stride, c_stride;

  DEVICE int n_tiles(int width) const {
    return ceil_div(m, tile_height) * ceil_div(n, width) * n_splits;
  }

  // Neighbours lie side by side, so that they find each other's rows of a in the L2 cache.
  DEVICE Tile tile(int index, int width, int depth) const {
    const u32 across = ceil_div(n, width), down = ceil_div(m, tile_height);
    const int split = n_splits > 1 ? index / across / down : 0, n_steps = ceil_div(k, depth);
    const int first = n_steps * split / n_splits, end = n_steps * (split + 1) / n_splits;
    const int row = (index / across - split * down) * tile_height, column = index % across * width;
    return {index, row, column, split, first, end - first};
  }
};

// Samples are the rows of c or, if the operands are transposed, what is summed over.
struct ProblemArgs {
  SampleCount n_samples;
  int n_neurons;  // the other of m and k
  int n, n_splits, a_stride, b_stride, c_stride;

  template <bool Transposed>
  DEVICE Problem read() const {
    const int n_rows = rows_of_products(n_samples);
    const int m = Transposed ? n_neurons : n_rows, k = Transposed ? n_rows : n_neurons;
    return {m, k, n, Transposed ? n_splits : 1, a_stride, b_stride, c_stride};
  }
};

// A `Fragment` says where in the tile a thread's sums lie: sum i in row first_row() + row(i), and
// in column first_column() + column(i). Its `n_columns` come in runs of `run`, every `run_step`
// columns. The same columns belong to `n_lanes` lanes that are `lane_step` apart, in each of
// `n_groups` warps. This one is of Hopper's 8 warps that follow the producer's 4.
template <int Width>
struct HopperFragment {
  static constexpr int n_columns = Width / 4, run = 2, run_step = 8;
  static constexpr int n_lanes = 8, lane_step = 4, n_groups = 8;
  DEVICE static int group() { return threadIdx.x / 32 - 4; }
  DEVICE static int first_row() { return 16 * group() + lane_index() / 4; }
  DEVICE static int first_column() { return 2 * (lane_index() % 4); }
  DEVICE static int row(int i) { return i / 2 % 2 * 8; }
  DEVICE static int column(int i) { return i / 4 * 8 + i % 2; }
};

// Writes a thread's values straight from its registers. `Piece` divides both n and a run.
template <typename Fragment, int Piece, typename Output, int N>
DEVICE void store_fragment(Output* c, const Problem& problem, const Tile& tile,
                           const float (&values)[N]) {
  const int row = tile.row + Fragment::first_row(), column = tile.column + Fragment::first_column();
  const int rows_left = problem.m - row, columns_left = problem.n - column;
  c += (i64(tile.split) * problem.m + row) * problem.c_stride + column;
#pragma unroll
  for (int i = 0; i < N; i += Piece) {
    if (Fragment::row(i) < rows_left && Fragment::column(i) < columns_left) {
      Vector<float, Piece> adjacent;
#pragma unroll
      for (int j = 0; j < Piece; ++j) adjacent[j] = values[i + j];
      store_vector(c + Fragment::row(i) * problem.c_stride + Fragment::column(i),
                   to_elements<Output>(adjacent));
    }
  }
}

}  // namespace fusefield
