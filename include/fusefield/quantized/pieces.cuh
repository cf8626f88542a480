// How the pieces of a quantised network reach its kernel. Each tile takes all, in their order.
#pragma once

#include "fusefield/copy_ring.cuh"
#include "fusefield/quantized/packing.cuh"

namespace fusefield {

// They all lie in shared memory.
template <typename Shape>
class ResidentPieces {
 public:
  DEVICE explicit ResidentPieces(const QuantizedLayers& layers) {
    PieceWriter<Shape>::write(shared_memory<char>(), layers, threadIdx.x, blockDim.x);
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
  DEVICE explicit StreamedPieces(const QuantizedLayers& layers) : pieces_(layers.pieces) {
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
