// A network's weights in shared memory: all at once if they fit, else a panel at a time.
#pragma once

#include "fusefield/networks/shape.cuh"

namespace fusefield {

// Rounds float32 parameters and lays them out as panels. `n_threads` threads take part.
template <typename Shape>
DEVICE void write_panels(typename Shape::T* panels, const float* params, int thread,
                         int n_threads) {
#pragma unroll 4
  for (int unit = thread; unit < Shape::n_params / 8; unit += n_threads) {
    const auto values = load_vector<8>(params + Shape::source_of(unit));
    store_vector(panels + 8 * unit, narrow<typename Shape::T>(values));
  }
}

template <typename Shape>
class ResidentWeights {
  using T = typename Shape::T;

 public:
  static constexpr int bytes = Shape::n_params * sizeof(T);
  static constexpr bool couples_groups = false;

  DEVICE explicit ResidentWeights(const void* params) {
    write_panels<Shape>(shared_memory<T>(), static_cast<const float*>(params), threadIdx.x,
                        blockDim.x);
    publish_operands();
    __syncthreads();
  }

  DEVICE char* acquire(Panel panel) { return shared_memory<char>() + panel.offset * sizeof(T); }

  DEVICE void finish() {}
};

// Copies panels that pack_weights wrote. With two slots, the next one arrives during a product.
// All groups of the block must acquire the same panels, in the order of `scheduled`.
template <typename Shape, int Slots, bool Backward, bool ToInputs>
class StreamedWeights {
  using T = typename Shape::T;
  static constexpr int slot_bytes = Shape::largest_panel * sizeof(T);
  static constexpr int n_hidden = Shape::n_layers - 1, n_in = Shape::n_input_chunks;
  static constexpr int n_out =
      Shape::n_output_chunks * (Backward && Shape::n_output_chunks > 1 ? 2 : 1);
  static constexpr int n_steps =
      n_in + n_hidden + n_out + (Backward ? n_hidden : 0) + (ToInputs ? n_in : 0);

 public:
  static constexpr int bytes = Slots * slot_bytes;
  static constexpr bool couples_groups = true;

  DEVICE explicit StreamedWeights(const void* panels) : panels_(static_cast<const T*>(panels)) {
    if constexpr (Slots == 2) start_copy(scheduled(0));
  }

  DEVICE char* acquire(Panel panel) {
    if constexpr (Slots == 1) {
      __syncthreads();
      start_copy(panel);
    }
    wait_for_copies<0>();
    publish_operands();
    __syncthreads();
    char* ready = slot();
    if constexpr (Slots == 2) {
      slot_ ^= 1;
      step_ = step_ + 1 < n_steps ? step_ + 1 : 0;
      start_copy(scheduled(step_));
    }
    return ready;
  }

  DEVICE void finish() { wait_for_copies<0>(); }

 private:
  DEVICE static Panel scheduled(int step) {
    if (step < n_in) return Shape::input_panel(step * chunk_columns);
    if ((step -= n_in) < n_hidden) return Shape::hidden_panel(1 + step);
    if ((step -= n_hidden) < n_out) {
      return Shape::output_panel(step % Shape::n_output_chunks * chunk_columns);
    }
    if ((step -= n_out) < n_hidden) return Shape::hidden_panel(n_hidden - step);
    return Shape::input_panel((step - n_hidden) * chunk_columns);
  }

  DEVICE char* slot() const { return shared_memory<char>() + slot_ * slot_bytes; }

  DEVICE void start_copy(Panel panel) const {
    for (int i = 8 * threadIdx.x; i < panel.size; i += 8 * blockDim.x) {
      start_copy_of_16_bytes(slot() + i * sizeof(T), panels_ + panel.offset + i);
    }
    commit_copies();
  }

  const T* panels_;
  int slot_ = 0, step_ = 0;
};

}  // namespace fusefield
