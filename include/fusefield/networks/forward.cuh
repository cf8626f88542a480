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
  DEVICE Rows tiles_later(int n_tiles) const {
    Rows later = *this;
    later.first += n_tiles * samples_per_tile;
    return later;
  }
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

template <typename Real>
DEVICE int count_tiles(int n_samples) {
  return ceil_div(n_samples, Rows<Real>::samples_per_tile);
}

// For a tile's lambdas. The compiler calls the longest ones, and keeps all that they use in memory.
#define INLINED __attribute__((always_inline))

// Calls body(tile, the next one) for this group's tiles from `tile` on, until that returns false,
// and returns the first tile left.
template <typename Real, typename Body>
DEVICE int for_each_tile(int tile, int n_samples, Body body) {
  const int n_tiles = count_tiles<Real>(n_samples), step = gridDim.x * (blockDim.x / group_threads);
  for (; tile < n_tiles; tile += step) {
    if (!body(tile, tile + step)) return tile + step;
  }
  return tile;
}

// Whether the block's first group has one more tile than this one, which stopped at `tile_left`.
template <typename Real>
DEVICE bool has_fewer_tiles(int tile_left, int n_samples) {
  return tile_left - group_index() * int(gridDim.x) < count_tiles<Real>(n_samples);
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

// Tangents are scaled down by a further `tangent_shift` bits.
template <typename Encoding, int Columns, typename Real>
DEVICE Operand<Columns> encode_chunk(const Batch& batch, Rows<Real> rows, int first_column,
                                     int tangent_shift = 0) {
  const float scale = power_of_two(-rows.tangent_exponent(batch) - tangent_shift);
  // Turing has no registers to spare for what the compiler would compute once for all tiles.
  const int residue =
      FUSEFIELD_ARCH < 80 ? opaque(8 * rows.first + column_of_pair(0)) & 6 : column_of_pair(0);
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

// The same for `rows` and the tiles that follow them.
template <typename Encoding, int Columns, int Tiles, typename Real>
DEVICE Operand<Columns, Tiles> encode_tiles(const Batch& batch, Rows<Real> rows, int first_column,
                                            int tangent_shift = 0) {
  Operand<Columns, Tiles> inputs;
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    inputs.set_tile(tile, encode_chunk<Encoding, Columns>(batch, rows.tiles_later(tile),
                                                          first_column, tangent_shift));
  }
  return inputs;
}

// Runs product(meanwhile) for a product over `K` columns, and store(column) for every 16th of
// `Columns`. Stores are spread over the product, so that they wait for memory while tensor cores
// work. Those to shared memory come before a wgmma, which reads that too.
template <typename Recorder, int K, int Columns, typename Store, typename Product>
DEVICE void store_during(Store store, Product product) {
  constexpr int n_steps = K / 16, n_stores = Columns / 16;
  if constexpr (has_wgmma && Recorder::is_in_shared) {
    static_for<n_stores>([&](auto i) { store(16 * i.value); });
    product(NothingMeanwhile{});
  } else {
    product([&](auto step) {
      constexpr int k = decltype(step)::value;
      static_for<ceil_div((k + 1) * n_stores, n_steps), ceil_div(k * n_stores, n_steps)>(
          [&](auto i) { store(16 * i.value); });
    });
  }
}

// sums (+)= `operand` times the columns of matrix `layer` from `first_column` on. A layer `Begins`
// with its biases. store(first, columns) sees the operand, 16 columns at a time.
template <typename Shape, typename Real, typename Recorder, bool Begins, typename Weights,
          int Columns, int Tiles, typename Store>
DEVICE void forward_product(Sums<Shape::width, Tiles>& sums, Operand<Columns, Tiles>& operand,
                            Weights& weights, int layer, int first_column, Store store) {
  for_each_part<Columns, Weights::part_columns>([&](auto first, auto columns) {
    constexpr int start = decltype(first)::value, n_columns = decltype(columns)::value;
    auto& part = operand.template columns_from<n_columns>(start);
    char* panel = weights.acquire(Shape::panel(layer, first_column + start, n_columns));
    store_during<Recorder, n_columns, n_columns>(
        [&](int column) { store(start + column, part.template columns_from<16>(column)); },
        [&](auto meanwhile) {
          if constexpr (Begins && decltype(first)::value == 0) {
            weights.template begin_layer<Real>(sums, layer * Shape::width, part, panel, meanwhile);
          } else {
            multiply<typename Shape::T, false, true>(sums, part, {panel}, {}, meanwhile);
          }
        });
    weights.release();
  });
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

template <typename Encoding, int Tiles = 1, typename Real>
DEVICE auto encode_first_chunk(const Batch& batch, Rows<Real> rows) {
  return encode_tiles<Encoding, lesser(Encoding::width, chunk_columns), Tiles>(batch, rows, 0);
}

// Value number v of a thread's sums, which is in its first row if that is paired with a tangent.
template <typename Real, int Columns, int Tiles>
DEVICE Real number_at(const Sums<Columns, Tiles>& sums, int v) {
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
  static constexpr bool is_in_shared = false, lends_inputs = false, repeats_inputs = false;

  template <typename... Unused>
  DEVICE explicit NoRecorder(const Unused&...) {}
  DEVICE void begin_tile(int) const {}
  template <typename Inputs>
  DEVICE void record_inputs(int, int, const Inputs&) const {}
  template <typename Values>
  DEVICE void record_values(int, int, const Values&) const {}
  template <typename Layer>
  DEVICE void record_gates(int, const Layer&, const Layer&) const {}
};

// Calls visit(first column, operand) for each chunk of the inputs that a skip connection reads.
//
// Loading the inputs is quicker than encoding them again. They must not just stay in registers:
// ptxas 13.0 sets the constants of an operand that two wgmma share only in time for the second.
template <typename Encoding, int Tiles, typename Real, typename Recorder, typename Visit>
DEVICE void revisit_inputs(const Batch& batch, Rows<Real> rows, const Recorder& recorder,
                           int tangent_shift, Visit visit) {
  if constexpr (Recorder::lends_inputs) {
    for_each_chunk<Encoding::width>([&](int start, auto columns) {
      visit(start, recorder.template load_inputs<decltype(columns)::value>(start));
    });
  } else {
    for_each_chunk<Encoding::width>([&](int start, auto columns) {
      constexpr int n_columns = decltype(columns)::value;
      visit(start, encode_tiles<Encoding, n_columns, Tiles>(batch, rows, start, tangent_shift));
    });
  }
}

// The caller encodes the first chunk, so that it can do so early. Returns the last hidden layer.
// `recorder` sees what a backward pass will need, and prepare(sums, layer) may rescale tangents,
// adding the bits by which it scales them down to `tangent_shift`.
template <typename Shape, typename Encoding, typename Activation, typename Real, typename Weights,
          typename Recorder, int FirstColumns, int Tiles, typename Prepare>
DEVICE Operand<Shape::width, Tiles> run_hidden_layers(const Batch& batch, Rows<Real> rows,
                                                      Operand<FirstColumns, Tiles> first_chunk,
                                                      Weights& weights, Recorder& recorder,
                                                      Prepare prepare,
                                                      const int& tangent_shift = 0) {
  using T = typename Shape::T;
  constexpr int width = Shape::width;
  Sums<width, Tiles> sums;
  // A skip connection's columns start at `offset`.
  const auto add_inputs = [&](int layer, int offset, int start, auto inputs) {
    forward_product<Shape, Real, Recorder, false>(
        sums, inputs, weights, layer, offset + start,
        [&](int first, const auto& part) { recorder.record_inputs(layer, start + first, part); });
  };
  const auto skip_to = [&](int layer) {
    if constexpr (Shape::n_skips > 0) {
      revisit_inputs<Encoding, Tiles>(batch, rows, recorder, tangent_shift,
                                      [&](int start, auto inputs) {
                                        add_inputs(layer, Shape::own_columns(layer), start, inputs);
                                      });
    }
  };
  forward_product<Shape, Real, Recorder, true>(
      sums, first_chunk, weights, 0, 0,
      [&](int first, const auto& part) { recorder.record_inputs(0, first, part); });
  for_each_chunk<Shape::n_inputs - FirstColumns>([&](int later, auto columns) {
    const int start = FirstColumns + later;
    add_inputs(0, 0, start,
               encode_tiles<Encoding, decltype(columns)::value, Tiles>(batch, rows, start));
  });
  if constexpr (Shape::first_skips) skip_to(0);

  Operand<width, Tiles> hidden;
  const auto activate = [&](int layer) {
    prepare(sums, layer);
    Operand<width, Tiles> slopes;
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
    forward_product<Shape, Real, Recorder, true>(
        sums, hidden, weights, layer, 0,
        [&](int first, const auto& part) { recorder.record_values(layer - 1, first, part); });
    if (Shape::skips_into_middle(layer)) skip_to(layer);
    activate(layer);
  });
  recorder.record_values(Shape::n_layers - 1, 0, hidden);
  if constexpr (Shape::last_skips && Recorder::repeats_inputs) {
    revisit_inputs<Encoding, Tiles>(
        batch, rows, recorder, tangent_shift,
        [&](int start, auto inputs) { recorder.record_inputs(Shape::n_layers, start, inputs); });
  }
  return hidden;
}

// The chunk of `outputs` from `first` on, before their activation. `panel` has their weights.
template <typename Shape, typename Encoding, int Columns, int Tiles, typename Real,
          typename Weights, typename Recorder>
DEVICE void run_last_layer(Sums<Columns, Tiles>& outputs, int first, char* panel,
                           Operand<Shape::width, Tiles>& hidden, const Batch& batch,
                           Rows<Real> rows, const Weights& weights, const Recorder& recorder,
                           int tangent_shift = 0) {
  weights.template begin_layer<Real>(outputs, Shape::n_layers * Shape::width + first, hidden,
                                     panel);
  if constexpr (Shape::last_skips) {
    revisit_inputs<Encoding, Tiles>(
        batch, rows, recorder, tangent_shift, [&](int start, auto inputs) {
          multiply<typename Shape::T, false, true>(
              outputs, inputs, Blocked<Columns>{panel}.from_column(Shape::width + start));
        });
  }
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
