// From a quantised model's tensors to the pieces of shape.cuh.
#pragma once

#include "fusefield/quantized/shape.cuh"

namespace fusefield {

struct QuantizedLayers {
  const signed char* weights;
  const float *factors, *biases;
  char* pieces;  // in global memory, for StreamedPieces
};

template <typename Shape>
class PieceWriter {
 public:
  DEVICE static void write(char* pieces, const QuantizedLayers& layers, int thread, int n_threads) {
    // Each job starts at other threads, so that those of a small network wait for memory together.
    write_first_layer(pieces, layers.weights, thread, n_threads);
    write_factors(pieces, layers, (thread + n_threads * 5 / 8) % n_threads, n_threads);
    write_later_layers(pieces, layers.weights, n_threads - 1 - thread, n_threads);
  }

 private:
  // They are counted through all layers, with those that only pad one.
  struct Neuron {
    int layer, row;

    DEVICE Neuron(u32 index)
        : layer(lesser<u32>(index / Shape::width, Shape::n_layers)),
          row(index - layer * Shape::width) {}
    DEVICE bool exists() const { return layer == Shape::n_layers || row < Shape::stored_width; }
    DEVICE int first_code() const { return Shape::first_code(layer, row); }

    // Of a value in one of the piece's planes, which have `size` bytes for each neuron.
    DEVICE int place(int bytes_before, int size) const {
      const int own = u32(row) % Shape::piece_rows, first = row - own;
      const int height = lesser(Shape::n_rows(layer) - first, Shape::piece_rows);
      return Shape::first_byte(layer) + first * Shape::row_bytes(layer) + bytes_before * height +
             own * size;
    }
  };

  // Calls use(neuron, byte, load(neuron, byte)) for every 16 of `Bytes`. Eight neighbours take
  // eight neurons, whose places are adjacent.
  template <int Bytes, typename Load, typename Use>
  DEVICE static void for_each_part(int first, int end, int thread, int n_threads, Load load,
                                   Use use) {
    const auto neuron = [=](u32 i) { return Neuron(first + i / (Bytes / 2) * 8 + i % 8); };
    const auto byte = [](u32 i) { return int(i / 8 % (Bytes / 16) * 16); };
    for_each_loaded<(Shape::width > 64 ? 8 : 2)>(
        thread, (end - first) * Bytes / 16, n_threads,
        [&](int i) { return load(neuron(i), byte(i)); },
        [&](int i, const auto& loaded) { use(neuron(i), byte(i), loaded); });
  }

  // Every code is exact in float16.
  DEVICE static void write_first_layer(char* pieces, const signed char* weights, int thread,
                                       int n_threads) {
    for_each_part<2 * Shape::n_inputs>(
        0, Shape::width, thread, n_threads,
        [&](Neuron neuron, int byte) {
          const auto* first =
              reinterpret_cast<const u32*>(weights + neuron.first_code() + byte / 2);
          return neuron.exists() ? load_vector<2>(first) : Vector<u32, 2>{};
        },
        [&](Neuron neuron, int byte, const Vector<u32, 2>& words) {
          Vector<signed char, 8> codes;
          memcpy(&codes, &words, sizeof(codes));
          store_vector(reinterpret_cast<half*>(pieces + neuron.place(byte, 16)),
                       narrow<half>(Shape::Codes::decode(codes)));
        });
  }

  // A lane gets sums 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, and passes them on as neighbours.
  DEVICE static void write_later_layers(char* pieces, const signed char* weights, int thread,
                                        int n_threads) {
    for_each_part<Shape::width + Shape::has_skips * Shape::n_feature_codes>(
        Shape::width, Shape::n_neurons, thread, n_threads,
        [&](Neuron neuron, int byte) {
          const bool is_feature = byte >= Shape::width && Shape::skips(neuron.layer);
          const int column = is_feature ? byte - Shape::width + Shape::stored_width : byte;
          const auto* first = reinterpret_cast<const u32*>(weights + neuron.first_code() + column);
          const bool is_inside = column < Shape::stored_width + is_feature * Shape::n_inputs;
          return neuron.exists() && is_inside ? load_vector<4>(first) : Vector<u32, 4>{};
        },
        [&](Neuron neuron, int byte, const Vector<u32, 4>& codes) {
          if (Shape::has_skips && byte >= Shape::weight_bytes(neuron.layer)) return;
          Vector<u32, 4> words;
#pragma unroll
          for (int t = 0; t < 4; ++t) {
            words[t] = (codes[t / 2] >> t % 2 * 16 & 0xffff) | codes[2 + t / 2] >> t % 2 * 16 << 16;
          }
          store_vector(reinterpret_cast<u32*>(pieces + neuron.place(byte, 16)), words);
        });
  }

  DEVICE static void write_factors(char* pieces, const QuantizedLayers& layers, int thread,
                                   int n_threads) {
    for (int i = thread; i < Shape::n_neurons; i += n_threads) {
      const Neuron neuron(i);
      const int stored = neuron.exists() ? neuron.layer * Shape::stored_width + neuron.row : 0;
      const Vector<float, 2> factors = load_vector<2>(layers.factors + 2 * stored);
      const float bias = Shape::has_bias ? layers.biases[stored] : 0;
      const bool is_joined = Shape::joins_factors && neuron.layer < Shape::n_layers;
      const float share = is_joined ? factors[1] * Shape::Codes::relu_factor : 1;
      const float planes[] = {share * factors[0], share * bias, factors[1]};
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        const int place = neuron.place(Shape::weight_bytes(neuron.layer) + 4 * k, 4);
        *reinterpret_cast<float*>(pieces + place) = neuron.exists() ? planes[k] : 0;
      }
    }
  }
};

}  // namespace fusefield
