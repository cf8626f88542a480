// Weight gradients from the stashes that mlp_backward spilled. Bound by memory.
//
// blockIdx.y is a piece of a matrix from `first_layer` on, with 64 columns for each of the block's
// groups. blockIdx.x is a share of the tiles, which stream through shared memory. Each block writes
// a partial sum. The first matrix's blocks also encode, so each of its pieces comes `FirstShares`
// times.
#include "fusefield/networks/forward.cuh"
#include "fusefield/networks/weight_gradients.cuh"

namespace fusefield {

template <typename Shape, typename Encoding, typename Spilled, int Groups, int Stages,
          int FirstShares>
struct MlpWeightGradient {
  static constexpr int min_blocks = 1;
  static constexpr int width = Shape::width, piece_columns = 64 * Groups;
  static constexpr int threads = Groups * group_threads;
  static constexpr int column_bytes = tile_rows * sizeof(typename Shape::T);
  static constexpr int stage_bytes = (width + piece_columns) * column_bytes;
  using Layout = typename Spilled::Layout;
  using Real = typename Spilled::Real;
  static constexpr int n_first_pieces = ceil_div(Shape::n_inputs, piece_columns);
  using Outer = OuterSums<typename Shape::T, width, 64>;

  struct Args {
    Batch batch;
    WeightGradientArgs gradients;
    float* first_partials;  // [share][parameter of the first matrix]
    float* later_partials;  // [share][parameter of the others]
    float* first_bias_partials;
    float* later_bias_partials;
    int n_later_weights, n_later_biases;
    int first_layer;
  };

  // Matrix `layer`'s gradient is the product of a `width`-wide operand and this part of another.
  // The columns of a skip connection start a new piece. In the last matrix they belong to the wide
  // operand, and so come in further *bands* of `width`.
  struct Piece {
    int layer, first, n_columns, band = 0;

    DEVICE bool is_last() const { return layer == Shape::n_layers; }
    DEVICE bool skips() const { return Shape::skips_into_middle(layer) && first >= width; }
  };

  DEVICE static Piece piece_number(int index, int layer) {
    for (;; ++layer) {
      const int n_columns =
          layer < Shape::n_layers ? Shape::own_columns(layer) : Shape::padded_outputs;
      const int n_pieces = ceil_div(n_columns, piece_columns);
      const int first = index % n_pieces * piece_columns;
      Piece piece = {layer, first, lesser(piece_columns, n_columns - first)};
      if (Shape::last_skips && piece.is_last()) piece.band = index / n_pieces;
      index -= n_pieces * (layer ? 1 : FirstShares);
      if (index < 0 || piece.is_last()) return piece;
      if (!Shape::skips_into_middle(layer)) continue;
      if (const int own = index * piece_columns; own < Shape::n_inputs) {
        return {layer, width + own, lesser(piece_columns, Shape::n_inputs - own)};
      }
      index -= n_first_pieces;
    }
  }

  DEVICE static void run(const Args& args) {
    const Piece piece = piece_number(blockIdx.y, args.first_layer);
    const int own_first = 64 * group_index();
    const int share = blockIdx.x + (piece.layer ? 0 : blockIdx.y / n_first_pieces * gridDim.x);
    const int step = gridDim.x * (piece.layer ? 1 : FirstShares);
    // The last tiles come first, while they are still in the cache.
    const int start = count_tiles<Real>(args.batch.n_samples) - 1 - share;
    const auto stage = [](int i) { return shared_memory<char>() + i % Stages * stage_bytes; };
    // The `width`-wide operand, and the piece of the other.
    const int activation_column = piece.skips() || piece.band
                                      ? Layout::input_column(piece.layer) + (piece.band - 1) * width
                                      : Layout::activation_column(greater(piece.layer - 1, 0));
    const auto operand = [&](int tile, bool is_wide) -> const char* {
      const char* deltas = Spilled::deltas_of(args.gradients, tile) +
                           Layout::delta_column(piece.layer) * column_bytes;
      const char* activations =
          Spilled::activations_of(args.gradients, tile) + activation_column * column_bytes;
      return (piece.is_last() == is_wide ? activations : deltas) +
             (is_wide ? 0 : piece.first * column_bytes);
    };
    BlockCopy<threads, width * column_bytes> wide;
    BlockCopy<threads, piece_columns * column_bytes> narrow(
        piece.layer ? piece.n_columns * column_bytes : 0);
    const auto fetch = [&](int tile) {
      wide.fetch(operand(greater(tile, 0), true));
      narrow.fetch(operand(greater(tile, 0), false));
    };
    fetch(start);
    const auto start_copy = [&](int i) {
      if (const int tile = start - i * step; tile >= 0) {
        wide.put(stage(i));
        narrow.put(stage(i) + width * column_bytes);
        if (piece.layer == 0) {
          prefetch_inputs<Encoding, Real>(args.batch, greater(tile - 2 * step, 0));
          encode(args.batch, tile, piece.first + own_first, stage(i), width + own_first);
        }
        fetch(tile - step);
      }
      commit_copies();
    };

    // Each tile has its own scale, and the sums follow it. A tile far below the largest is left
    // out, which keeps them within float32.
    Outer total = {};
    // A group sums the biases that have the numbers of its own columns. The first matrix's columns
    // may be too few for that, so there one group takes all.
    ColumnSums<typename Shape::T, Real, Shape::has_bias * 64> own_biases = {};
    ColumnSums<typename Shape::T, Real, Shape::has_bias * width> first_biases = {};
    const bool has_first_biases = piece.layer == 0 && piece.first + own_first == 0;
    const int n_rows = piece.is_last() ? Shape::padded_outputs : width;
    const int n_own_biases =
        piece.layer && !piece.band ? lesser(n_rows - piece.first - own_first, 64) : 0;
    const int own_deltas = (piece.is_last() ? width : piece.first) + own_first;
    const auto scale_sums = [&](float factor) {
      total.scale(factor), first_biases.scale(factor), own_biases.scale(factor);
    };
    int current = exponent_of(0), largest = current;
#pragma unroll 1
    for (int i = 1 - Stages, tile = start - i * step; i < 0 || tile >= 0; ++i, tile -= step) {
      const int exponent = i < 0 ? 0 : Spilled::exponents_of(args.gradients, tile)[piece.layer];
      await_stage<Stages>([&] { start_copy(i + Stages - 1); });
      if (i < 0 || own_first >= piece.n_columns) continue;

      largest = greater(largest, exponent);
      if (exponent < largest - 60) continue;
      if (exponent != current) scale_sums(power_of_two(current - exponent));
      current = exponent;

      // Columns past the piece's end hold stale data. It reaches only sums that are not stored.
      const Blocked<tile_rows> operands = {stage(i)};
      add_outer_products<width>(
          [&](auto visit) { visit(total); },
          [&] { total.add(operands, operands.from_column(width + own_first)); });
      if (has_first_biases) first_biases.add(operands);
      if (n_own_biases > 0) own_biases.add(operands.from_column(own_deltas));
    }
    scale_sums(power_of_two(-delta_scale_exponent(current)));

    const int later = greater(args.first_layer, 1);
    float* matrix = piece.layer == 0
                        ? args.first_partials + i64(share) * width * Shape::first_columns
                        : args.later_partials + i64(share) * args.n_later_weights +
                              (Shape::matrix_offset(piece.layer) - Shape::matrix_offset(later));
    float* biases = piece.layer == 0 ? args.first_bias_partials + share * width
                                     : args.later_bias_partials + share * args.n_later_biases +
                                           (piece.layer - later) * width + piece.first + own_first;
    float magnitude = has_first_biases ? first_biases.store(biases) : 0.f;
    magnitude += own_biases.store(biases, n_own_biases);
    total.for_each_pair([&](int row, int column, Pair pair) {
      row += piece.band * width;
      if (own_first + column >= piece.n_columns || (piece.band && row >= Shape::last_columns))
        return;
      const auto store_from = [&](int first) {
        magnitude += store_weight_pair(matrix, Shape::matrix_columns(piece.layer), piece.is_last(),
                                       row, first + own_first + column, pair);
      };
      store_from(piece.first);
      if (Shape::first_skips && piece.layer == 0) store_from(Shape::n_inputs + piece.first);
    });
    args.gradients.verdicts.judge(magnitude);
  }

  // Writes the chunk of inputs that starts at `wanted`, if there is one.
  DEVICE static void encode(const Batch& batch, int tile, int wanted, char* stage, int column) {
    for_each_chunk<Shape::n_inputs>([&](int first, auto columns) {
      if (first != wanted) return;
      const Rows<Real> rows(tile, batch.n_samples);
      const auto inputs = encode_chunk<Encoding, decltype(columns)::value>(batch, rows, first);
      Stash<true>{{stage}}.store_pairs(column, inputs);
    });
  }
};

}  // namespace fusefield
