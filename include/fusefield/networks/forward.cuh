// The forward pass of one tile. Activations go from one product to the next in registers.
#pragma once

#include "fusefield/encodings/tree.cuh"
#include "fusefield/networks/weights.cuh"

namespace fusefield {

// The two rows of which a thread holds columns. They are two samples, or in dual numbers one sample
// and its tangent, for which products are just the same. Past the batch's end they repeat its last.
template <typename Real>
struct Rows {
  static constexpr int samples_per_tile = is_dual<Real> ? tile_rows / 2 : tile_rows;
  static constexpr int distance = is_dual<Real> ? 0 : 8;
  int first, n_samples;

  DEVICE Rows(int tile, int n)
      : first(tile * samples_per_tile + samples_per_tile / 4 * warp_in_group() + lane_index() / 4),
        n_samples(n) {}
  DEVICE bool exists(int pair) const { return first + pair % 2 * distance < n_samples; }
  DEVICE int sample(int pair) const {
    return lesser(first + pair % 2 * distance, last_of(n_samples));
  }

  // The encoding's tangent row holds its true values times 2 to the minus this.
  DEVICE int tangent_exponent(const Batch& batch) const {
    return is_dual<Real> ? batch.tangent_exponents[sample(0)] : 0;
  }
};

// Tiles are dealt to all groups of all blocks, to different blocks first.
DEVICE int first_tile_of_group() { return group_index() * gridDim.x + blockIdx.x; }

// Calls body(tile, the next one) for this group's tiles from `tile` on, until that returns false,
// and returns the first tile left. If `Together`, a block's groups all make the same number of
// calls, some for the tile just past the batch's end.
template <typename Real, bool Together, typename Body>
DEVICE int for_each_tile(int tile, int n_samples, Body body) {
  const int n_tiles = ceil_div(n_samples, Rows<Real>::samples_per_tile);
  const int lead = group_index() * gridDim.x, step = gridDim.x * (blockDim.x / group_threads);
  for (; tile - (Together ? lead : 0) < n_tiles; tile += step) {
    if (!body(Together ? lesser(tile, n_tiles) : tile, tile + step)) return tile + step;
  }
  return tile;
}

// Two tiles of all groups must fit in the cache, or they are fetched twice.
constexpr int max_prefetched_row_bytes = 256;

// Asks for a tile's rows of a row-major matrix. `InBulk` takes fewer instructions, which suits a
// backward pass, but slows a pass that is bound by memory.
template <int Width, typename Real, bool InBulk, int MaxRowBytes = max_prefetched_row_bytes,
          typename T>
DEVICE void prefetch_rows(const T* matrix, int tile, int n_samples) {
  if (Width * sizeof(T) > MaxRowBytes) return;
  constexpr int per_line = 128 / sizeof(T), per_tile = Rows<Real>::samples_per_tile;
  const int n_values = lesser(per_tile, n_samples - tile * per_tile) * Width;
#if FUSEFIELD_ARCH == 90
  if constexpr (InBulk) {
    const int n_bytes = n_values * int(sizeof(T)) & ~15;
    if (threadIdx.x % group_threads == 0 && n_bytes > 0) {
      prefetch_in_bulk(matrix + i64(tile) * (per_tile * Width), n_bytes);
    }
    return;
  }
#endif
  // One round is enough, but with an `if` in its place such a pass measured 1 to 4% slower.
#pragma unroll 1
  for (int i = threadIdx.x % group_threads * per_line; i < n_values;
       i += group_threads * per_line) {
    prefetch_to_l2(matrix + i64(tile) * per_tile * Width + i);
  }
}

template <typename Encoding, typename Real, bool InBulk = false>
DEVICE void prefetch_inputs(const Batch& batch, int tile) {
  const int first = tile * Rows<Real>::samples_per_tile;
  if (first >= batch.n_samples) return;
  if constexpr (Encoding::reads_inputs) {
    prefetch_rows<Encoding::n_inputs, Real, InBulk>(batch.x.values, tile, batch.n_samples);
  }
  // A tile has up to two lines in each plane.
  const int plane = threadIdx.x % group_threads / 2, line = threadIdx.x % 2;
  if (plane < ceil_div(Encoding::n_features, 2)) {
    const u32* planes = static_cast<const u32*>(batch.features);
    prefetch_to_l2(planes + plane * batch.stride + first + (is_dual<Real> ? 0 : line * 32));
  }
  if (is_dual<Real> && plane < Encoding::width / 2) {
    prefetch_to_l2(batch.tangents + 2 * (plane * batch.stride + first) + line * 32);
  }
}

template <typename Encoding, int Columns, typename Real>
DEVICE Operand<Columns> encode_chunk(const Batch& batch, Rows<Real> rows, int first_column) {
  const float scale = power_of_two(-rows.tangent_exponent(batch));
  const int residue = column_of_pair(0);
  const Sample<typename Encoding::T, float> samples[2] = {Encoding::sample(batch, rows.sample(0)),
                                                          Encoding::sample(batch, rows.sample(1))};
  Operand<Columns> inputs;
#pragma unroll
  for (int i = 0; i < inputs.n_pairs; ++i) {
    const int column = first_column + residue + i / 2 * 8;
    if (is_dual<Real> && i % 2) {
      const auto pair = load_vector<2>(batch.tangents + column * batch.stride + 2 * rows.sample(i));
      inputs.pairs[i] = pack<typename Encoding::T>(pair[0] * scale, pair[1] * scale);
    } else {
      inputs.pairs[i] = Encoding::packed_pair(samples[i % 2], {column, residue});
    }
  }
  return inputs;
}

// Groups that share streamed weights move in step. If every other one does its stores after its
// product, then one's stores hide behind the other's product.
template <typename Weights, typename Stores, typename Product>
DEVICE void staggered(Stores stores, Product product) {
  const bool is_late = Weights::couples_groups && group_index() % 2;
  if (!is_late) stores();
  product();
  if (is_late) stores();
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

template <typename Encoding, typename Real>
DEVICE auto encode_first_chunk(const Batch& batch, Rows<Real> rows) {
  return encode_chunk<Encoding, lesser(Encoding::width, chunk_columns)>(batch, rows, 0);
}

// Value number v of a thread's sums, which is in its first row if that is paired with a tangent.
template <typename Real, int Columns>
DEVICE Real number_at(const Sums<Columns>& sums, int v) {
  if constexpr (is_dual<Real>) {
    return {sums.values[v & ~2], sums.values[v | 2]};
  } else {
    return sums.values[v];
  }
}

// What the row of pair number `pair` holds of a number.
DEVICE float in_row(float x, int) { return x; }
DEVICE float in_row(Dual x, int pair) { return pair % 2 ? x.tangent : x.value; }

struct NoRecorder {
  template <typename... Unused>
  DEVICE explicit NoRecorder(const Unused&...) {}
  DEVICE void begin_tile(int) const {}
  template <typename Inputs>
  DEVICE void record_inputs(int, const Inputs&) const {}
  template <typename Values>
  DEVICE void record_values(int, int, const Values&) const {}
  template <typename Layer>
  DEVICE void record_gates(int, const Layer&, const Layer&) const {}
};

// The caller encodes the first chunk, so that it can do so early. Returns the last hidden layer.
// `recorder` sees what a backward pass will need, and prepare(sums, layer) may rescale tangents.
template <typename Shape, typename Encoding, typename Activation, typename Real, typename Weights,
          typename Recorder, int FirstColumns, typename Prepare>
DEVICE Operand<Shape::width> run_hidden_layers(const Batch& batch, Rows<Real> rows,
                                               Operand<FirstColumns> first_chunk, Weights& weights,
                                               Recorder& recorder, Prepare prepare) {
  using T = typename Shape::T;
  constexpr int width = Shape::width;
  Sums<width> sums;
  recorder.record_inputs(0, first_chunk);
  weights.template begin_layer<Real>(sums, 0, first_chunk, weights.acquire(Shape::input_panel(0)));
  for_each_chunk<Shape::n_inputs - FirstColumns>([&](int later, auto columns) {
    const int first = FirstColumns + later;
    auto inputs = encode_chunk<Encoding, decltype(columns)::value>(batch, rows, first);
    recorder.record_inputs(first, inputs);
    multiply<T, false, true>(sums, inputs, {weights.acquire(Shape::input_panel(first))});
  });

  Operand<width> hidden;
  const auto activate = [&](int layer) {
    prepare(sums, layer);
    Operand<width> slopes;
#pragma unroll
    for (int i = 0; i < hidden.n_pairs; ++i) {
      if constexpr (is_same<Activation, ReLUActivation> && !is_dual<Real>) {
        hidden.pairs[i] = pack_relu<T>(sums.values[2 * i], sums.values[2 * i + 1]);
      } else {
        const Real low = number_at<Real>(sums, 2 * i), high = number_at<Real>(sums, 2 * i + 1);
        const Taylor a = Activation::at(value_of(low)), b = Activation::at(value_of(high));
        hidden.pairs[i] = pack<T>(in_row(evaluate(a, low), i), in_row(evaluate(b, high), i));
        slopes.pairs[i] =
            pack<T>(in_row(differentiate(a, low), i), in_row(differentiate(b, high), i));
      }
    }
    recorder.record_gates(layer, hidden, slopes);
  };
  activate(0);
  for_each_later_layer<Shape::n_layers>([&](int layer) {
    Shape::for_each_part([&](auto first, auto columns) {
      auto& part = hidden.template columns_from<decltype(columns)::value>(first.value);
      char* panel = weights.acquire(Shape::hidden_panel(layer, first.value));
      staggered<Weights>([&] { recorder.record_values(layer - 1, first.value, part); },
                         [&] {
                           if constexpr (decltype(first)::value == 0) {
                             weights.template begin_layer<Real>(sums, layer * width, part, panel);
                           } else {
                             multiply<T, false, true>(sums, part, {panel});
                           }
                         });
    });
    activate(layer);
  });
  recorder.record_values(Shape::n_layers - 1, 0, hidden);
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
DEVICE void store_rows(Output* matrix, Rows<float> rows, int first_column,
                       const Sums<Columns>& sums) {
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
