// A network's weights in shared memory: all at once if they fit, else a panel at a time.
#pragma once

#include "fusefield/copy_ring.cuh"
#include "fusefield/dual.cuh"
#include "fusefield/networks/shape.cuh"

namespace fusefield {

// Rounds float32 parameters and lays them out as panels. `n_warps` warps take a patch at a time,
// so that both their loads and their stores are in runs.
template <typename Shape>
DEVICE void write_panels(typename Shape::T* panels, const float* params, int warp, int n_warps) {
  const u32 row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 4;
  for_each_loaded<2>(
      warp, Shape::n_patches, n_warps,
      [&](int index) {
        const Patch patch = Shape::patch(index);
        const float* upper = params + (patch.source + row * patch.matrix_columns + column);
        return Vector<Vector<float, 4>, 2>{load_vector<4>(upper),
                                           load_vector<4>(upper + 8 * patch.matrix_columns)};
      },
      [&](int index, const auto& halves) {
        const Patch patch = Shape::patch(index);
        const u32 upper =
            patch.destination + (column / 8 * patch.panel_rows + row) * 8 + column % 8;
        store_vector(panels + upper, narrow<typename Shape::T>(halves[0]));
        store_vector(panels + upper + 64, narrow<typename Shape::T>(halves[1]));
      });
}

struct WeightArgs {
  const float* params;
  const void* panels;  // for StreamedWeights
};

// Biases lie `Offset` bytes into shared memory, each as three 16-bit numbers that add up to it.
// Tensor cores add those faster than threads could load them. A barrier must follow the
// constructor.
template <typename Shape, int Offset>
class Biases {
  using T = typename Shape::T;

 public:
  // compute-sanitizer takes a product to read 16 different columns, where this one reads 8 twice.
  static constexpr int bytes = Offset + (Shape::has_bias ? 16 * (Shape::n_biases + 128) : 0);

  DEVICE explicit Biases(const float* params) {
    for (int i = threadIdx.x; Shape::has_bias && i < Shape::n_biases; i += blockDim.x) {
      Vector<float, 8> parts = {params[Shape::n_weights + i]};
      parts[1] = parts[0] - round_to<T>(parts[0]);
      parts[2] = parts[1] - round_to<T>(parts[1]);
      store_vector(shared_memory<T>() + Offset / 2 + 8 * i, narrow<T>(parts));
    }
  }

  // sums = the biases from `first_bias` on, if there are any, plus a product. Tangents get none.
  template <typename Real, int N, int K>
  DEVICE void begin_layer(Sums<N>& sums, int first_bias, Operand<K>& operand, char* panel) const {
    const u32 ones = pack<T>(1.f, 1.f);
    const BiasTerm bias = {{ones, is_dual<Real> ? 0 : ones},
                           shared_memory<char>() + Offset + 16 * first_bias};
    multiply<T, false, false, Shape::has_bias>(sums, operand, {panel}, bias);
  }
};

// They start `Offset` bytes into shared memory.
template <typename Shape, int Offset = 0>
class ResidentWeights : public Biases<Shape, Offset + 2 * Shape::n_weights> {
  using T = typename Shape::T;

 public:
  static constexpr bool couples_groups = false;

  DEVICE explicit ResidentWeights(const WeightArgs& args) : ResidentWeights::Biases(args.params) {
    write_panels<Shape>(shared_memory<T>() + Offset / 2, args.params, threadIdx.x / 32,
                        blockDim.x / 32);
    publish_operands();
    __syncthreads();
  }

  DEVICE char* acquire(Panel panel) {
    return shared_memory<char>() + Offset + panel.offset * sizeof(T);
  }

  DEVICE void finish() {}
};

// Copies panels that pack_weights wrote. With several slots, later ones arrive during a product.
// All groups of the block must acquire the same panels, in the order of `scheduled`.
template <typename Shape, int Slots, bool Forward, bool Backward, bool ToInputs,
          typename Ring = CopyRing<Slots, 2 * Shape::largest_panel>>
class StreamedWeights : public Biases<Shape, Ring::bytes> {
  using T = typename Shape::T;
  static constexpr int n_hidden = (Shape::n_layers - 1) * Shape::n_parts;
  static constexpr int n_in = Shape::n_input_chunks;
  static constexpr int n_out =
      Shape::n_output_chunks * (Backward && Shape::n_output_chunks > 1 ? 2 : 1);
  static constexpr int first_step = Forward ? 0 : n_in + n_hidden;
  static constexpr int n_steps =
      n_in + n_hidden + n_out + (Backward ? n_hidden : 0) + (ToInputs ? n_in : 0);

 public:
  static constexpr bool couples_groups = true;

  DEVICE explicit StreamedWeights(const WeightArgs& args)
      : StreamedWeights::Biases(args.params), panels_(static_cast<const T*>(args.panels)) {
    for (int i = 0; i < Slots - 1; ++i) start_next_copy();
  }

  DEVICE char* acquire(Panel) {
    return ring_.acquire([&] { start_next_copy(); });
  }

  DEVICE void finish() { ring_.finish(); }

 private:
  DEVICE static Panel scheduled(int step) {
    if (step < n_in) return Shape::input_panel(step * chunk_columns);
    if ((step -= n_in) < n_hidden) return hidden_panel(1 + step / Shape::n_parts, step);
    if ((step -= n_hidden) < n_out) {
      return Shape::output_panel(step % Shape::n_output_chunks * chunk_columns);
    }
    if ((step -= n_out) < n_hidden)
      return hidden_panel(Shape::n_layers - 1 - step / Shape::n_parts, step);
    return Shape::input_panel((step - n_hidden) * chunk_columns);
  }

  DEVICE static Panel hidden_panel(int layer, int step) {
    return Shape::hidden_panel(layer, step % Shape::n_parts * Shape::part_columns);
  }

  DEVICE void start_next_copy() {
    const Panel panel = scheduled(step_);
    ring_.start(reinterpret_cast<const char*>(panels_ + panel.offset), panel.size * sizeof(T));
    step_ = step_ + 1 < n_steps ? step_ + 1 : first_step;
  }

  const T* panels_;
  Ring ring_;
  int step_ = first_step;
};

}  // namespace fusefield
