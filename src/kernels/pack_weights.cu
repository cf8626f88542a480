// Lays a network's weights out as panels in global memory, for StreamedWeights.
#include "fusefield/networks/weights.cuh"

namespace fusefield {

template <typename Shape>
struct PackWeights {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* params;
    typename Shape::T* panels;
  };

  DEVICE static void run(const Args& args) {
    write_panels<Shape>(args.panels, args.params, global_thread_index() / 32,
                        gridDim.x * blockDim.x / 32);
  }
};

}  // namespace fusefield
