// Lays a quantised network out in the pieces of quantized/pieces.cuh. blockIdx.y is the layer, and
// a thread writes 16 bytes of a neuron's weights.
#include "fusefield/quantized/pieces.cuh"

namespace fusefield {

template <typename Shape>
struct PackQuantized {
  static constexpr int min_blocks = 1;

  struct Args {
    const signed char* weights;
    const float *factors, *biases;
    char* pieces;
  };

  DEVICE static int n_columns(int layer) {
    return layer ? Shape::stored_width + Shape::skips(layer) * Shape::n_inputs : Shape::n_inputs;
  }

  DEVICE static void run(const Args& args) {
    const int layer = blockIdx.y, n_rows = Shape::n_rows(layer),
              n_bytes = Shape::weight_bytes(layer);
    const int row = int(global_thread_index()) % n_rows;
    const int byte = int(global_thread_index()) / n_rows * 16;
    if (byte >= n_bytes) return;

    const signed char* codes = args.weights + row * n_columns(layer);
    const int own = row % Shape::piece_rows, height = lesser(n_rows - row + own, Shape::piece_rows);
    char* piece = args.pieces + (row - own) * Shape::row_bytes(layer);
    for (int earlier = 0; earlier < layer; ++earlier) {
      codes += Shape::stored_width * n_columns(earlier);
      piece += Shape::width * Shape::row_bytes(earlier);
    }

    const bool exists = layer == Shape::n_layers || row < Shape::stored_width;
    Vector<u32, 4> words = {};
    if (exists) words = layer ? shuffled(codes, byte) : in_float16(codes + byte / 2);
    store_vector(reinterpret_cast<u32*>(piece + byte * height + 16 * own), words);
    if (byte == 0) {
      const Vector<float, 3> factors = exists ? factors_of(args, layer, row) : Vector<float, 3>{};
      float* const planes = reinterpret_cast<float*>(piece + n_bytes * height);
      for (int i = 0; i < 3; ++i) planes[i * height + own] = factors[i];
    }
  }

  // Every code is exact in it.
  DEVICE static Vector<u32, 4> in_float16(const signed char* first) {
    const auto codes = load_vector<8>(first);
    Vector<u32, 4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] =
          pack<half>(Shape::Codes::decode(codes[2 * i]), Shape::Codes::decode(codes[2 * i + 1]));
    }
    return words;
  }

  // A lane gets sums 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, and passes them on as neighbours.
  DEVICE static Vector<u32, 4> shuffled(const signed char* row, int byte) {
    const bool is_feature = byte >= Shape::width;
    const int column = is_feature ? byte - Shape::width + Shape::stored_width : byte;
    Vector<u32, 4> words = {};
    if (column < Shape::stored_width + is_feature * Shape::n_inputs) {
      const auto pairs = load_vector<8>(reinterpret_cast<const u16*>(row + column));
#pragma unroll
      for (int t = 0; t < 4; ++t) words[t] = pairs[t] | u32(pairs[t + 4]) << 16;
    }
    return words;
  }

  DEVICE static Vector<float, 3> factors_of(const Args& args, int layer, int row) {
    const int neuron = layer * Shape::stored_width + row;
    const float of_sum = args.factors[2 * neuron], of_activation = args.factors[2 * neuron + 1];
    const float bias = Shape::has_bias ? args.biases[neuron] : 0;
    const bool is_joined = Shape::joins_factors && layer < Shape::n_layers;
    const float share = is_joined ? of_activation / Shape::Codes::largest : 1;
    return {share * of_sum, share * bias, of_activation};
  }
};

}  // namespace fusefield
