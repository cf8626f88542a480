// The forward pass of one tile. Activations go from one product to the next in registers.
#pragma once

#include "fusefield/encodings/tree.cuh"
#include "fusefield/networks/weights.cuh"

namespace fusefield {

// The two samples of which a thread holds columns. Past the batch's end they repeat its last.
struct Rows {
  int first, n_samples;

  DEVICE Rows(int tile, int n) : first(tile * tile_rows + row_of_pair(0)), n_samples(n) {}
  DEVICE bool exists(int pair) const { return first + pair % 2 * 8 < n_samples; }
  DEVICE int sample(int pair) const { return lesser(first + pair % 2 * 8, n_samples - 1); }
};

// Deals tiles to all groups of all blocks, to different blocks first: body(tile, the next one).
// If `Together`, a block's groups all make the same number of calls, some for the tile
// just past the batch's end.
template <bool Together, typename Body>
DEVICE void for_each_tile(int n_samples, Body body) {
  const int n_tiles = ceil_div(n_samples, tile_rows), lead = group_index() * gridDim.x;
  const int step = gridDim.x * (blockDim.x / group_threads);
  for (int tile = lead + blockIdx.x; tile - (Together ? lead : 0) < n_tiles; tile += step) {
    body(Together ? lesser(tile, n_tiles) : tile, tile + step);
  }
}

// Asks for a tile's rows of a row-major matrix.
template <int Width, typename T>
DEVICE void prefetch_rows(const T* matrix, int tile, int n_samples) {
  // The tiles of all groups must fit in the cache, or they are fetched twice.
  if (Width * sizeof(T) > 256) return;
  constexpr int per_line = 128 / sizeof(T);
  const int n_values = lesser(tile_rows, n_samples - tile * tile_rows) * Width;
#pragma unroll 1
  for (int i = threadIdx.x % group_threads * per_line; i < n_values;
       i += group_threads * per_line) {
    prefetch_to_l2(matrix + i64(tile) * tile_rows * Width + i);
  }
}

template <typename Encoding>
DEVICE void prefetch_inputs(const Batch& batch, int tile) {
  if (tile * tile_rows >= batch.n_samples) return;
  if constexpr (Encoding::reads_inputs) {
    prefetch_rows<Encoding::n_inputs>(batch.x, tile, batch.n_samples);
  }
  // A tile has two lines in each feature plane.
  const int line = threadIdx.x % group_threads;
  if (line / 2 < ceil_div(Encoding::n_features, 2)) {
    const u32* planes = static_cast<const u32*>(batch.features);
    prefetch_to_l2(planes + line / 2 * batch.stride + tile * tile_rows + line % 2 * 32);
  }
}

template <typename Encoding, int Columns>
DEVICE Operand<Columns> encode_chunk(const Batch& batch, Rows rows, int first_column) {
  Operand<Columns> inputs;
#pragma unroll
  for (int i = 0; i < inputs.n_pairs; ++i) {
    const auto sample = Encoding::sample(batch, rows.sample(i));
    inputs.pairs[i] =
        Encoding::packed_pair(sample, {first_column + column_of_pair(i), column_of_pair(0)});
  }
  return inputs;
}

// Calls body(layer) for layers [1, End), unrolled unless there are many.
template <int End, typename Body>
DEVICE void for_each_later_layer(Body body) {
  if constexpr (End <= 4) {
    static_for<End, 1>([&](auto layer) { body(layer.value); });
  } else {
#pragma unroll 1
    for (int layer = 1; layer < End; ++layer) body(layer);
  }
}

template <typename Encoding>
DEVICE auto encode_first_chunk(const Batch& batch, Rows rows) {
  return encode_chunk<Encoding, lesser(Encoding::width, chunk_columns)>(batch, rows, 0);
}

// The caller encodes the first chunk, so that it can do so early. Returns the last hidden layer.
// `recorder` sees what a backward pass will need.
template <typename Shape, typename Encoding, typename Activation, typename Weights,
          typename Recorder, int FirstColumns>
DEVICE Operand<Shape::width> run_hidden_layers(const Batch& batch, Rows rows,
                                               Operand<FirstColumns> first_chunk, Weights& weights,
                                               Recorder& recorder) {
  using T = typename Shape::T;
  constexpr int width = Shape::width;
  Sums<width> sums;
  recorder.record_inputs(0, first_chunk);
  multiply<T, false, false>(sums, first_chunk, {weights.acquire(Shape::input_panel(0))});
  for_each_chunk<Shape::n_inputs - FirstColumns>([&](int later, auto columns) {
    const int first = FirstColumns + later;
    auto inputs = encode_chunk<Encoding, decltype(columns)::value>(batch, rows, first);
    recorder.record_inputs(first, inputs);
    multiply<T, false, true>(sums, inputs, {weights.acquire(Shape::input_panel(first))});
  });

  Operand<width> hidden;
  const auto activate = [&](int layer) {
    Operand<width> slopes;
#pragma unroll
    for (int i = 0; i < hidden.n_pairs; ++i) {
      const float low = sums.values[2 * i], high = sums.values[2 * i + 1];
      const Taylor a = Activation::at(low), b = Activation::at(high);
      constexpr bool is_relu = is_same<Activation, ReLUActivation>;
      hidden.pairs[i] = is_relu ? pack_relu<T>(low, high) : pack<T>(a.value, b.value);
      slopes.pairs[i] = pack<T>(a.slope, b.slope);
    }
    recorder.record_layer(layer, hidden, slopes);
  };
  activate(0);
  for_each_later_layer<Shape::n_layers>([&](int layer) {
    Shape::for_each_part([&](auto first, auto columns) {
      auto& part = hidden.template columns_from<decltype(columns)::value>(first.value);
      char* panel = weights.acquire(Shape::hidden_panel(layer, first.value));
      multiply<T, false, decltype(first)::value != 0>(sums, part, {panel});
    });
    activate(layer);
  });
  return hidden;
}

// Calls visit(row's pair number, column, value index) for a thread's values below column `End`.
template <int Columns, int End, typename Visit>
DEVICE void for_each_value(int first_column, Visit visit) {
#pragma unroll
  for (int v = 0; v < Sums<Columns>::n_values; ++v) {
    const int column = first_column + column_of_pair(v / 2) + v % 2;
    if (End % 16 == 0 || column < End) visit(v / 2, column, v);
  }
}

// Stores those of a chunk's values that lie within a row-major matrix.
template <int Width, int Columns, typename Output>
DEVICE void store_rows(Output* matrix, Rows rows, int first_column, const Sums<Columns>& sums) {
  constexpr int n = Width % 2 ? 1 : 2;
#pragma unroll
  for (int v = 0; v < sums.n_values; v += n) {
    const int column = first_column + column_of_pair(v / 2) + v % 2;
    if (column >= Width || !rows.exists(v / 2)) continue;
    Vector<float, n> values;
#pragma unroll
    for (int k = 0; k < n; ++k) values[k] = sums.values[v + k];
    store_vector(matrix + i64(rows.sample(v / 2)) * Width + column, narrow<Output>(values));
  }
}

}  // namespace fusefield
