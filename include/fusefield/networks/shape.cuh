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

// A *panel* is what one product reads: a chunk of the first matrix's columns, up to 128 columns of
// a hidden matrix, or a chunk of the last matrix's rows. Panels are stored as Blocked matrices, in
// the parameters' order.
struct Panel {
  int offset, size;  // in values
};

// 16x16 weights: where they start in the parameters and in the panels.
struct Patch {
  u32 source, destination;
  u32 panel_rows, matrix_columns;
};

template <typename Storage, int Inputs, int Width, int HiddenLayers, int Outputs, bool HasBias>
struct Shape {
  using T = Storage;
  static constexpr int n_inputs = Inputs, width = Width, n_layers = HiddenLayers;
  static constexpr int n_outputs = Outputs, padded_outputs = ceil_div(Outputs, 16) * 16;
  static constexpr int n_input_chunks = ceil_div(Inputs, chunk_columns);
  static constexpr int n_output_chunks = ceil_div(Outputs, chunk_columns);
  static constexpr int part_columns = lesser(Width, 128), n_parts = ceil_div(Width, part_columns);
  static constexpr int largest_panel =
      Width * greater(n_layers > 1 ? part_columns : 0,
                      lesser(chunk_columns, greater(Inputs, padded_outputs)));

  // Matrix `layer` makes hidden layer `layer`. Matrix `n_layers` makes the outputs.
  __device__ static constexpr int matrix_offset(int layer) {
    return layer ? Width * (Inputs + Width * (layer - 1)) : 0;
  }
  static constexpr int last_offset = Width * (Inputs + Width * (n_layers - 1));
  static constexpr int n_weights = last_offset + padded_outputs * Width;
  static constexpr bool has_bias = HasBias;
  static constexpr int n_biases = HasBias ? n_layers * Width + padded_outputs : 0;

  DEVICE static Panel input_panel(int first) {
    return {first * Width, lesser(chunk_columns, Inputs - first) * Width};
  }
  DEVICE static Panel hidden_panel(int layer, int first) {
    return {matrix_offset(layer) + first * Width, lesser(part_columns, Width - first) * Width};
  }
  DEVICE static Panel output_panel(int first) {
    return {last_offset + first * Width, lesser(chunk_columns, padded_outputs - first) * Width};
  }

  // Calls visit(Constant<first column>, Constant<width>) for each panel of a hidden matrix.
  template <typename Visit>
  DEVICE static void for_each_part(Visit visit) {
    static_for<n_parts>([&](auto part) {
      constexpr int first = decltype(part)::value * part_columns;
      visit(Constant<first>{}, Constant<lesser(part_columns, Width - first)>{});
    });
  }

  // Patches go through the parameters in bands of 16 rows.
  static constexpr int n_patches = n_weights / 256;

  DEVICE static Patch patch(u32 index) {
    constexpr u32 n_first = Width * Inputs, n_hidden_rows = Width * (n_layers - 1);
    if (index < n_first / 256) {
      const u32 row = index / (Inputs / 16) * 16, column = index % (Inputs / 16) * 16;
      return {row * Inputs + column, column * Width + 8 * row, Width, Inputs};
    }
    // The later matrices are equally wide, so their rows are counted together.
    index -= n_first / 256;
    const u32 row = index / (Width / 16) * 16, column = index % (Width / 16) * 16;
    const bool is_hidden = row < n_hidden_rows;
    const u32 within = is_hidden ? row % Width : (row - n_hidden_rows) % chunk_columns;
    const u32 rows_left = n_hidden_rows + padded_outputs - (row - within);
    const u32 n_rows = is_hidden ? Width : lesser<u32>(chunk_columns, rows_left);
    return {n_first + row * Width + column,
            n_first + (row - within) * Width + column * n_rows + 8 * within, n_rows, Width};
  }
};

}  // namespace fusefield
