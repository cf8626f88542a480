// How the fused kernel of a quantised network wants its weights, and how they reach it.
//
// A *piece* is up to 64 neurons of a layer: their weights as a Blocked matrix, then their factors
// for sums, their biases, and their factors for activations. The first layer's weights are float16.
#pragma once

#include "fusefield/copy_ring.cuh"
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
  static constexpr int piece_rows = 64, factor_bytes = 12;
  // Then a hidden neuron's first factor and bias give shares of the largest code.
  static constexpr bool joins_factors = is_same<Activation, ReLUActivation>;

  __device__ static constexpr bool skips(int layer) {
    return layer < 32 && Skips >> layer % 32 & 1;
  }
  DEVICE static int n_rows(int layer) { return layer < n_layers ? width : padded_outputs; }
  DEVICE static int weight_bytes(int layer) {
    return layer ? width + skips(layer) * n_feature_codes : 2 * Inputs;
  }
  DEVICE static int row_bytes(int layer) { return weight_bytes(layer) + factor_bytes; }
};

// They all lie in shared memory. Each tile takes every piece, in their order.
template <int Bytes>
class ResidentPieces {
 public:
  DEVICE explicit ResidentPieces(const char* pieces) {
    for (int i = 16 * threadIdx.x; i < Bytes; i += 16 * blockDim.x) {
      start_copy_of_16_bytes(shared_memory<char>() + i, pieces + i);
    }
    commit_copies();
    wait_for_copies<0>();
    publish_operands();
    __syncthreads();
  }

  static constexpr bool couples_groups = false;

  DEVICE void begin_tile() { next_ = shared_memory<char>(); }
  DEVICE char* take(int /*first_row*/, int n_bytes) { return (next_ += n_bytes) - n_bytes; }
  DEVICE void finish() {}

 private:
  char* next_;
};

// They stream through it, `SlotRows` neurons at a time. All groups must take the same pieces.
template <typename Shape, int Slots, int SlotRows, int SlotBytes>
class StreamedPieces {
 public:
  DEVICE explicit StreamedPieces(const char* pieces) : pieces_(pieces) {
    for (int i = 0; i < Slots - 1; ++i) start_next_copy();
  }

  static constexpr bool couples_groups = true;

  DEVICE void begin_tile() {}

  DEVICE char* take(int first_row, int n_bytes) {
    if (first_row % SlotRows == 0) next_ = ring_.acquire([&] { start_next_copy(); });
    return (next_ += n_bytes) - n_bytes;
  }

  DEVICE void finish() { ring_.finish(); }

 private:
  DEVICE void start_next_copy() {
    const int rows_left = Shape::n_rows(layer_) - row_;
    const int n_bytes = lesser(rows_left, SlotRows) * Shape::row_bytes(layer_);
    ring_.start(pieces_ + offset_, n_bytes);
    offset_ += n_bytes, row_ += SlotRows;
    if (rows_left <= SlotRows) row_ = 0, ++layer_;
    if (layer_ > Shape::n_layers) layer_ = 0, offset_ = 0;
  }

  const char* const pieces_;
  CopyRing<Slots, SlotBytes> ring_;
  char* next_;
  int layer_ = 0, row_ = 0, offset_ = 0;
};

}  // namespace fusefield
