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
      visit(chunk * chunk_columns, Constant<chunk_columns>{});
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

  // The parameter at the start of the `unit`-th run of 8 values in the panels.
  DEVICE static int source_of(u32 unit) {
    if (unit < Width * Inputs / 8) return unit % Width * Inputs + unit / Width * 8;
    if (unit < last_offset / 8) {
      const u32 within = (unit - Width * Inputs / 8) % (Width * Width / 8);
      return 8 * (unit - within) + within % Width * Width + within / Width * 8;
    }
    constexpr u32 n_full = padded_outputs / chunk_columns, full_units = chunk_columns * Width / 8;
    const u32 within = (unit - last_offset / 8) % full_units;
    const bool is_full = unit < last_offset / 8 + n_full * full_units;
    constexpr u32 last_rows = greater(padded_outputs % chunk_columns, 1);
    const u32 row = is_full ? within % chunk_columns : within % last_rows;
    const u32 block = is_full ? within / chunk_columns : within / last_rows;
    return 8 * (unit - within) + row * Width + block * 8;
  }
};

}  // namespace fusefield
