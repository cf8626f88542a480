// Lays a network's weights out as panels in global memory, for StreamedWeights.
#include "fusefield/networks/weights.cuh"

namespace fusefield {

template <typename Shape, typename Order>
struct PackWeights {
  static constexpr int min_blocks = 1;

  using Args = WeightArgs;

  DEVICE static void run(const Args& args) {
    auto& packed = *static_cast<PackedWeights<Shape, Order>*>(args.panels);
    write_panels<Shape>(packed.panels, args.params, global_thread_index() / 32,
                        gridDim.x * blockDim.x / 32);
    if (global_thread_index() == 0) Order::list(packed.order);
  }
};

}  // namespace fusefield
