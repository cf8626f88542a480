// The sizes of a quantised network that runs in one kernel, and how that wants its weights.
//
// A *piece* is up to 64 neurons of a layer: their weights as a Blocked matrix, then their factors
// for sums, their biases, and their factors for activations. The first layer's weights are float16.
#pragma once

#include "fusefield/networks/activations.cuh"
#include "fusefield/quantized/codes.cuh"

namespace fusefield {

// `Inputs` and `Width` are multiples of 16. Bit i of `Skips` says that layer i reads the features.
template <typename CodeType, typename HiddenActivation, int Inputs, int Width, int HiddenLayers,
          int Outputs, bool HasBias, u32 Skips>
struct QuantizedShape {
  using Codes = CodeType;
  using Activation = HiddenActivation;
  static constexpr int n_inputs = Inputs, stored_width = Width, n_layers = HiddenLayers;
  static constexpr int n_outputs = Outputs, padded_outputs = ceil_div(Outputs, 16) * 16;
  static constexpr bool has_bias = HasBias, has_skips = Skips != 0;
  // A product takes 32 codes at a time.
  static constexpr int width = ceil_div(Width, 32) * 32;
  static constexpr int n_feature_codes = ceil_div(Inputs, 32) * 32;
  static constexpr int n_neurons = n_layers * width + padded_outputs;
  static constexpr int piece_rows = 64, factor_bytes = 12;
  // Then a hidden neuron's first factor and bias take in its second, and `Codes::relu_factor`.
  static constexpr bool joins_factors = is_same<Activation, ReLUActivation>;

  __device__ static constexpr bool skips(int layer) {
    return layer < 32 && Skips >> layer % 32 & 1;
  }
  DEVICE static int n_rows(int layer) { return layer < n_layers ? width : padded_outputs; }
  DEVICE static int weight_bytes(int layer) {
    return layer ? width + skips(layer) * n_feature_codes : 2 * Inputs;
  }
  DEVICE static int row_bytes(int layer) { return weight_bytes(layer) + factor_bytes; }

  // Where a layer's pieces start.
  DEVICE static int first_byte(int layer) {
    const int later = (layer - 1) * (width + factor_bytes) + skips_before(layer) * n_feature_codes;
    return layer ? width * (row_bytes(0) + later) : 0;
  }

  // Where a row starts among the codes as specs/quantized.py has them.
  DEVICE static int first_code(int layer, int row) {
    if (layer == 0) return row * Inputs;
    const int earlier = (layer - 1) * Width + (1 + skips_before(layer)) * Inputs;
    return Width * earlier + row * (Width + skips(layer) * Inputs);
  }

 private:
  DEVICE static int skips_before(int layer) {
    return has_skips ? __popc(layer < 32 ? Skips & ((1u << layer) - 1) : Skips) : 0;
  }
};

}  // namespace fusefield
