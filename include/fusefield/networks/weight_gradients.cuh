// The two ways in which a backward pass yields weight gradients. Each records a tile's activations
// and deltas in a stash, and gives back what the activation's derivative needs.
//
// Deltas are float16, so each tile's are scaled by a power of two taken from its largest output
// delta. That makes accuracy independent of the loss's scale.
#pragma once

#include "fusefield/networks/shape.cuh"

namespace fusefield {

// The largest output delta lands in [8, 16). It may grow 4,096-fold on its way back, and one that
// is 2^-16 as large still has ten bits.
DEVICE int delta_scale_exponent(int largest_exponent) { return 3 - largest_exponent; }

// Stores a pair of OuterSums into a row-major matrix.
DEVICE void store_weight_pair(float* matrix, int n_columns, bool transposed, int row, int column,
                              Pair pair) {
  if (transposed) {
    matrix[column * n_columns + row] = pair.x;
    matrix[(column + 1) * n_columns + row] = pair.y;
  } else {
    *reinterpret_cast<Pair*>(matrix + row * n_columns + column) = pair;
  }
}

struct WeightGradientArgs {
  float* partials;  // in registers: [block][parameter]
  char* stashes;    // spilled: [tile]
  u32* signs;       // spilled: [tile][layer][thread][word]
  int* exponents;   // spilled: [tile]
};

// A spilled stash lacks the columns of the inputs. This is where they would start.
template <typename Shape>
DEVICE char* spilled_stash(const WeightGradientArgs& args, int tile) {
  constexpr int input_bytes = Shape::n_inputs * tile_rows * sizeof(typename Shape::T);
  return args.stashes + i64(tile) * (Shape::stash_bytes - input_bytes) - input_bytes;
}

template <typename Shape, typename Activation, bool InShared>
class Recorder {
 protected:
  using T = typename Shape::T;
  using Layer = Operand<Shape::width>;
  static constexpr bool is_relu = is_same<Activation, ReLUActivation>;
  static constexpr bool is_linear = is_same<Activation, NoneActivation>;

 public:
  template <int Columns>
  DEVICE void record_inputs(int first, const Operand<Columns>& inputs) const {
    // The second pass of spilled gradients encodes again, which is cheaper than a trip to memory.
    if constexpr (InShared) stash_.store_pairs(first, inputs);
  }

  // Slopes wait in the place of the deltas that they will make. ReLU's follow from its values.
  DEVICE void record_layer(int layer, const Layer& values, const Layer& slopes) const {
    stash_.store(Shape::activation_column(layer), values);
    if constexpr (!is_relu && !is_linear) stash_.store(Shape::delta_column(layer), slopes);
  }

  template <int Columns>
  DEVICE void record_deltas(int layer, int first, const Operand<Columns>& deltas) const {
    stash_.store(Shape::delta_column(layer) + first, deltas);
  }

  DEVICE Layer load_gates(int layer) const {
    if constexpr (is_linear) return {};
    const int column = is_relu ? Shape::activation_column(layer) : Shape::delta_column(layer);
    return stash_.template load<Shape::width>(column);
  }

  // From the loss's derivative by a pair of activations to their deltas.
  DEVICE static u32 apply_gate(float low, float high, const Layer& gates, int pair) {
    if constexpr (is_linear) return pack<T>(low, high);
    if constexpr (is_relu) return keep_where_positive<T>(pack<T>(low, high), gates.pairs[pair]);
    const Pair slopes = unpack<T>(gates.pairs[pair]);
    return pack<T>(low * slopes.x, high * slopes.y);
  }

 protected:
  Stash<InShared> stash_;
};

// Small networks: each group keeps all weight gradients in registers across its tiles, with its
// stash in shared memory.
template <typename Shape, typename Activation>
class GradientsInRegisters : public Recorder<Shape, Activation, true> {
  using T = typename Shape::T;
  static constexpr int width = Shape::width, n_layers = Shape::n_layers;
  using First = OuterSums<T, width, Shape::n_inputs>;
  using Hidden = OuterSums<T, width, width>;
  using Last = OuterSums<T, width, Shape::padded_outputs>;  // transposed
  static constexpr int n_values =
      First::n_values + (n_layers - 1) * Hidden::n_values + Last::n_values;

 public:
  // At the end the same memory carries the group's sums to the first group.
  static constexpr int bytes_per_group = greater(Shape::stash_bytes, 4 * n_values * group_threads);

  DEVICE GradientsInRegisters(const WeightGradientArgs& args, char* shared)
      : args_(args), group_(group_index()) {
    this->stash_.bytes = shared + group_ * bytes_per_group;
    for_each_value([](float& value, int) { value = 0.f; });
  }

  DEVICE void begin_tile(int) {}

  // All tiles share the sums, so they share the largest exponent so far. Returns the one to use.
  DEVICE int settle_exponent(int exponent) {
    if (exponent > exponent_) {
      const float factor = power_of_two(exponent_ - exponent);
      for_each_value([&](float& value, int) { value *= factor; });
      exponent_ = exponent;
    }
    return exponent_;
  }

  DEVICE void end_records() const { publish_operands(); }

  DEVICE void end_tile() {
    sync_threads(1 + group_, group_threads);
    const auto at = [&](int column) { return this->stash_.from_column(column); };
    add_outer_products<width>([&](auto visit) { for_each_sums(visit); },
                              [&] {
                                first_.add(at(Shape::delta_column(0)), at(0));
#pragma unroll
                                for (int layer = 1; layer < n_layers; ++layer) {
                                  hidden_[layer - 1].add(at(Shape::delta_column(layer)),
                                                         at(Shape::activation_column(layer - 1)));
                                }
                                last_.add(at(Shape::activation_column(n_layers - 1)),
                                          at(Shape::delta_column(n_layers)));
                              });
    sync_threads(1 + group_, group_threads);
  }

  DEVICE void finish() {
    const float unit = power_of_two(-delta_scale_exponent(exponent_));
    float* own = reinterpret_cast<float*>(this->stash_.bytes) + threadIdx.x % group_threads;
    for_each_value([&](float& value, int i) {
      value *= unit;
      if (group_ > 0) own[i * group_threads] = value;
    });
    __syncthreads();
    if (group_ > 0) return;
    for (int other = 1; other < blockDim.x / group_threads; ++other) {
      const float* theirs = own + other * bytes_per_group / 4;
      for_each_value([&](float& value, int i) { value += theirs[i * group_threads]; });
    }

    float* partial = args_.partials + blockIdx.x * Shape::n_params;
    store_matrix<false>(partial, Shape::n_inputs, first_);
#pragma unroll
    for (int layer = 1; layer < n_layers; ++layer) {
      store_matrix<false>(partial + Shape::matrix_offset(layer), width, hidden_[layer - 1]);
    }
    store_matrix<true>(partial + Shape::last_offset, width, last_);
  }

 private:
  template <bool Transposed, typename Outer>
  DEVICE static void store_matrix(float* matrix, int n_columns, const Outer& sums) {
    sums.for_each_pair([&](int row, int column, Pair pair) {
      store_weight_pair(matrix, n_columns, Transposed, row, column, pair);
    });
  }

  template <typename Visit>
  DEVICE void for_each_sums(Visit visit) {
    visit(first_);
#pragma unroll
    for (int layer = 1; layer < n_layers; ++layer) visit(hidden_[layer - 1]);
    visit(last_);
  }

  template <typename Visit>
  DEVICE void for_each_value(Visit visit) {
    int i = 0;
    for_each_sums([&](auto& sums) {
#pragma unroll
      for (int v = 0; v < sums.n_values; ++v) visit(sums.values[v], i++);
    });
  }

  const WeightGradientArgs& args_;
  const int group_;
  int exponent_ = exponent_of(0);
  First first_;
  Hidden hidden_[greater(n_layers - 1, 1)];
  Last last_;
};

// Larger networks: stashes go to global memory, where mlp_weight_gradient multiplies them.
template <typename Shape, typename Activation>
class SpilledGradients : public Recorder<Shape, Activation, false> {
  using Base = Recorder<Shape, Activation, false>;
  using Layer = typename Base::Layer;
  // ReLU's gates are kept as bits, because the stash has left the cache when they are needed.
  static constexpr int n_sign_words = ceil_div(Layer::n_pairs, 16);
  using Signs = Vector<u32, n_sign_words>;

 public:
  static constexpr int bytes_per_group = 0;

  DEVICE SpilledGradients(const WeightGradientArgs& args, char*) : args_(args) {}

  DEVICE void begin_tile(int tile) {
    tile_ = tile;
    this->stash_.bytes = spilled_stash<Shape>(args_, tile);
  }

  DEVICE void record_layer(int layer, const Layer& values, const Layer& slopes) const {
    Base::record_layer(layer, values, slopes);
    if constexpr (Base::is_relu) {
      Signs signs = {};
#pragma unroll
      for (int i = 0; i < values.n_pairs; ++i) {
        // The smallest subnormal number is a single bit in each half.
        signs[i / 16] |= keep_where_positive<typename Shape::T>(0x00010001, values.pairs[i])
                         << i % 16;
      }
      *signs_of(layer) = signs;
    }
  }

  DEVICE auto load_gates(int layer) const {
    if constexpr (Base::is_relu) {
      return Signs(*signs_of(layer));
    } else {
      return Base::load_gates(layer);
    }
  }

  using Base::apply_gate;
  DEVICE static u32 apply_gate(float low, float high, const Signs& signs, int pair) {
    using T = typename Shape::T;
    return keep_where_positive<T>(pack<T>(low, high), signs[pair / 16] >> pair % 16 & 0x00010001);
  }

  DEVICE int settle_exponent(int exponent) const {
    if (threadIdx.x % group_threads == 0) args_.exponents[tile_] = exponent;
    return exponent;
  }

  DEVICE void end_records() const {}
  DEVICE void end_tile() const {}
  DEVICE void finish() const {}

 private:
  DEVICE Signs* signs_of(int layer) const {
    return reinterpret_cast<Signs*>(args_.signs) +
           (i64(tile_) * Shape::n_layers + layer) * group_threads + threadIdx.x % group_threads;
  }

  const WeightGradientArgs& args_;
  int tile_;
};

}  // namespace fusefield
