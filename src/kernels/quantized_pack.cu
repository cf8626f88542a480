// Lays a quantised network out as pieces in global memory, for StreamedPieces.
#include "fusefield/quantized/packing.cuh"

namespace fusefield {

template <typename Shape>
struct PackQuantized {
  static constexpr int min_blocks = 1;
  using Args = QuantizedLayers;

  DEVICE static void run(const Args& args) {
    PieceWriter<Shape>::write(args.pieces, args, global_thread_index(), gridDim.x * blockDim.x);
  }
};

}  // namespace fusefield
