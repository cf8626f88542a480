// The sizes of one multilayer perceptron, and where its parameters lie.
#pragma once

#include "fusefield/networks/activations.cuh"
#include "fusefield/networks/tiles.cuh"

namespace fusefield {

// Inputs and outputs pass through registers this many at a time, so there can be any number.
constexpr int chunk_columns = 64;

// Calls visit(first column, Constant<width>) for each chunk of N columns.
template <int N, typename Visit>
DEVICE void for_each_chunk(Visit visit) {
  constexpr int n_full = N / chunk_columns;
  if constexpr (n_full > 4) {
#pragma unroll 1
    for (int chunk = 0; chunk < n_full; ++chunk) {
      visit(opaque(chunk) * chunk_columns, Constant<chunk_columns>{});
    }
  } else {
    static_for<n_full>(
        [&](auto chunk) { visit(chunk.value * chunk_columns, Constant<chunk_columns>{}); });
  }
  if constexpr (N % chunk_columns) visit(n_full * chunk_columns, Constant<N % chunk_columns>{});
}

// Calls visit(Constant<first column>, Constant<width>) for parts of N columns.
template <int N, int Part, typename Visit>
DEVICE void for_each_part(Visit visit) {
  static_for<ceil_div(N, Part)>([&](auto part) {
    constexpr int first = decltype(part)::value * Part;
    visit(Constant<first>{}, Constant<lesser(Part, N - first)>{});
  });
}

// A *panel* is what one product reads: some of a matrix's columns, or a chunk of the last matrix's
// rows. Panels are stored as Blocked matrices, in the parameters' order.
struct alignas(8) Panel {
  int offset, size;  // in values
};

// 16x16 weights: where they start in the parameters and in the panels.
struct Patch {
  u32 source, destination;
  u32 panel_rows, matrix_columns;
};

// The matrices `Skips` have further columns, for the network's inputs.
template <typename Storage, int Inputs, int Width, int HiddenLayers, int Outputs, bool HasBias,
          int... Skips>
struct Shape {
  using T = Storage;
  static constexpr int n_inputs = Inputs, width = Width, n_layers = HiddenLayers;
  static constexpr int n_outputs = Outputs, padded_outputs = ceil_div(Outputs, 16) * 16;
  static constexpr int n_output_chunks = ceil_div(Outputs, chunk_columns);

  static constexpr int n_skips = sizeof...(Skips);

  DEVICE static constexpr bool skips(int layer) { return ((layer == Skips) || ...); }
  // Loops over the matrices in between ask this, so that the two ends add no code to them.
  DEVICE static constexpr bool skips_into_middle(int layer) {
    return ((0 < Skips && Skips < n_layers && layer == Skips) || ...);
  }
  DEVICE static constexpr int skips_before(int layer) { return ((Skips < layer) + ... + 0); }

  // Matrix `layer` makes hidden layer `layer`. Matrix `n_layers` makes the outputs. The columns of
  // a skip connection follow a matrix's own.
  DEVICE static constexpr int own_columns(int layer) { return layer ? Width : Inputs; }
  DEVICE static constexpr int matrix_columns(int layer) {
    return own_columns(layer) + skips(layer) * Inputs;
  }
  DEVICE static constexpr int matrix_offset(int layer) {
    return layer ? Width * (Inputs * (1 + skips_before(layer)) + Width * (layer - 1)) : 0;
  }
  static constexpr bool first_skips = ((Skips == 0) || ...);
  static constexpr bool last_skips = ((Skips == n_layers) || ...);
  static constexpr int first_columns = Inputs * (1 + first_skips);
  static constexpr int last_columns = Width + last_skips * Inputs;
  static constexpr int last_offset =
      Width * (Inputs * (1 + n_skips - last_skips) + Width * (n_layers - 1));
  static constexpr int n_weights = last_offset + padded_outputs * last_columns;
  static constexpr bool has_bias = HasBias;
  static constexpr int n_biases = HasBias ? n_layers * Width + padded_outputs : 0;

  DEVICE static constexpr Panel panel(int layer, int first_column, int n_columns) {
    return {matrix_offset(layer) + first_column * Width, n_columns * Width};
  }
  DEVICE static constexpr Panel output_panel(int first) {
    return {last_offset + first * last_columns,
            lesser(chunk_columns, padded_outputs - first) * last_columns};
  }

  // Patches go through the parameters in bands of 16 rows.
  static constexpr int n_patches = n_weights / 256;

  DEVICE static Patch patch(u32 index) {
    if (index < Width * first_columns / 256) return patch_in<first_columns>(0, index);
    if (last_skips && index >= last_offset / 256) {
      constexpr u32 per_panel = chunk_columns * last_columns / 256;
      const u32 first = (index - last_offset / 256) / per_panel * chunk_columns;
      const Panel panel = output_panel(first);
      return patch_in<last_columns>(panel.offset, index, panel.size / last_columns);
    }
    const int at = 256 * index, n_ended = ((at >= matrix_offset(Skips + 1)) + ... + 0);
    if (((at >= matrix_offset(Skips)) + ... + 0) > n_ended) {
      const int layer = (((skips_before(Skips) == n_ended) * Skips) + ... + 0);
      return patch_in<Width + Inputs>(matrix_offset(layer), index);
    }
    // Without the columns for inputs all matrices are equally wide, so rows are counted together.
    constexpr u32 n_hidden_rows = Width * (n_layers - 1);
    const u32 n_first = Width * Inputs * (1 + n_ended);
    index -= n_first / 256;
    const u32 row = index / (Width / 16) * 16, column = index % (Width / 16) * 16;
    const bool is_hidden = row < n_hidden_rows;
    const u32 within = is_hidden ? row % Width : (row - n_hidden_rows) % chunk_columns;
    const u32 rows_left = n_hidden_rows + padded_outputs - (row - within);
    const u32 n_rows = is_hidden ? Width : lesser<u32>(chunk_columns, rows_left);
    return {n_first + row * Width + column,
            n_first + (row - within) * Width + column * n_rows + 8 * within, n_rows, Width};
  }

 private:
  // Within `n_rows` whole rows that start at `offset`.
  template <u32 Columns>
  DEVICE static Patch patch_in(u32 offset, u32 index, u32 n_rows = Width) {
    index -= offset / 256;
    const u32 row = index / (Columns / 16) * 16, column = index % (Columns / 16) * 16;
    return {offset + row * Columns + column, offset + column * n_rows + 8 * row, n_rows, Columns};
  }
};

}  // namespace fusefield
