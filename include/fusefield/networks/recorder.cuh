// What a backward pass keeps of one tile: the operands of weight gradients in two *stashes*, and
// the *gates* that carry a derivative through each activation.
//
// A delta is the loss's derivative by a value before its activation. In dual numbers a sample's
// tangent row carries the ordinary deltas back, and its value row carries their tangents, so that
// the sum over rows of deltas times activations is the tangent of the weight gradient.
#pragma once

#include "fusefield/networks/scales.cuh"
#include "fusefield/networks/shape.cuh"

namespace fusefield {

// Some of the first 32 layers, a bit for each.
template <u32 Bits>
struct Layers {
  static constexpr int size = Bits % 2 + Layers<Bits / 2>::size;

  DEVICE static constexpr bool has(int layer) { return layer < 32 && Bits >> layer & 1; }
  DEVICE static int count_before(int layer) {
    return layer < 32 ? __popc(Bits & ((1u << layer) - 1)) : size;
  }
};

template <>
struct Layers<0> {
  static constexpr int size = 0;

  DEVICE static constexpr bool has(int) { return false; }
  DEVICE static int count_before(int) { return 0; }
};

// The two stashes for matrices `First` to `Last`. One has the inputs if wanted and the activations
// that those matrices read, and the other the deltas of what they make. If `Last` is -1 there are
// only gates. `Ones` columns follow the inputs and each layer of activations. Some hidden layers
// may have `NoValues` or `NoDeltas`.
//
// Skip connections share the first matrix's inputs, except in dual numbers. There each later matrix
// gives the tangents another scale, so their `Repeats` of the inputs come first.
template <typename Shape, typename Activation, int First, int Last, bool WithInputs, int Repeats,
          int Ones = 0, u32 NoValues = 0, u32 NoDeltas = 0>
struct StashLayout {
  static constexpr bool is_relu = is_same<Activation, ReLUActivation>;
  // Slopes wait in the place of the deltas that they will make.
  static constexpr bool has_slopes = !is_relu && !is_same<Activation, NoneActivation>;
  using WithoutValues = Layers<NoValues>;
  using WithoutDeltas = Layers<NoDeltas>;
  using WithoutPlace = Layers<has_slopes ? 0 : NoDeltas>;
  static constexpr int first = First, last = Last, first_activation = greater(First - 1, 0);
  static constexpr int last_delta = has_slopes ? greater(Last, Shape::n_layers - 1) : Last;
  static constexpr bool has_inputs = WithInputs, repeats_inputs = Repeats > 0;
  static constexpr int input_columns = (Repeats + WithInputs) * (Shape::n_inputs + Ones);
  static constexpr int column_bytes = tile_rows * sizeof(typename Shape::T);
  static constexpr int activation_bytes =
      column_bytes * (input_columns + (Shape::width + Ones) * (greater(Last - first_activation, 0) -
                                                               WithoutValues::size));
  static constexpr int delta_bytes =
      column_bytes * (Shape::width * (last_delta - First - WithoutPlace::size) +
                      (last_delta == Shape::n_layers ? Shape::padded_outputs : Shape::width));

  DEVICE static int input_column(int matrix) {
    const int n_before =
        matrix ? Shape::skips_before(matrix) - Shape::skips_before(greater(First, 1)) : Repeats;
    return Repeats ? n_before * (Shape::n_inputs + Ones) : 0;
  }
  DEVICE static int activation_column(int layer) {
    return input_columns +
           (Shape::width + Ones) * (layer - first_activation - WithoutValues::count_before(layer));
  }
  DEVICE static int delta_column(int layer) {
    return Shape::width * (layer - First - WithoutPlace::count_before(layer));
  }
};

template <typename Shape, typename Activation, typename Number, typename StashColumns,
          bool InShared>
class Recorder {
  using T = typename Shape::T;
  using Layer = Operand<Shape::width>;
  using Signs = Vector<u32, ceil_div(Layer::n_pairs, 16)>;

 public:
  using Real = Number;
  using Layout = StashColumns;
  static constexpr bool is_in_shared = InShared;
  static constexpr bool lends_inputs = Layout::has_inputs && !is_dual<Real>;
  static constexpr bool repeats_inputs = Layout::repeats_inputs;
  // ReLU's gates follow from its values. Where those are not at hand, they are kept as bits.
  static constexpr bool keeps_signs =
      Layout::is_relu && !(InShared && Layout::first == 0 && Layout::last == Shape::n_layers);
  static constexpr int sign_bytes = keeps_signs * Shape::n_layers * group_threads * sizeof(Signs);

  DeltaScales<T> scales;

  template <int Columns>
  DEVICE void record_inputs(int matrix, int first, const Operand<Columns>& inputs) const {
    if (matrix ? Layout::repeats_inputs : Layout::has_inputs) {
      activations_.from_column(Layout::input_column(matrix))
          .store_pairs(first, inputs,
                       !matrix || (Layout::first <= matrix && matrix <= Layout::last));
    }
  }

  template <int Columns>
  DEVICE Operand<Columns> load_inputs(int first) const {
    return activations_.template load<Columns>(first);
  }

  template <int Columns>
  DEVICE void record_values(int layer, int first, const Operand<Columns>& values) const {
    activations_.from_column(Layout::activation_column(layer))
        .store(first, values, has_values(layer));
  }

  DEVICE void record_gates(int layer, const Layer& values, const Layer& slopes) const {
    if (layer < Layout::first) return;
    if constexpr (Layout::has_slopes) deltas_.store(Layout::delta_column(layer), slopes);
    if constexpr (keeps_signs) {
      Signs signs = {};
#pragma unroll
      for (int i = 0; i < values.n_pairs; i += is_dual<Real> ? 2 : 1) {
        signs[i / 16] |= keep_where_positive<T>(lowest_bits, values.pairs[i]) << i % 16;
      }
      *signs_of(layer) = signs;
    }
  }

  template <int Columns>
  DEVICE void record_deltas(int layer, int first, const Operand<Columns>& deltas) const {
    const bool wanted = layer <= Layout::last && !Layout::WithoutDeltas::has(layer);
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      Operand<16> part;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        part.pairs[i] = scales.to_tile_scale(deltas.pairs[column / 4 + i], i);
      }
      deltas_.from_column(Layout::delta_column(layer)).store(first + column, part, wanted);
    }
  }

  DEVICE Layer load_last_layer() const {
    return activations_.template load<Shape::width>(Layout::activation_column(Shape::n_layers - 1));
  }

  DEVICE auto load_gates(int layer) const {
    if constexpr (keeps_signs) {
      return Signs(*signs_of(layer));
    } else if constexpr (Layout::is_relu) {
      return activations_.template load<Shape::width>(Layout::activation_column(layer));
    } else if constexpr (Layout::has_slopes) {
      return deltas_.template load<Shape::width>(Layout::delta_column(layer));
    } else {
      return 0;
    }
  }

  // From the loss's derivative by a layer's activations to a pair of their deltas. In dual numbers
  // `between_rows` takes the second row's sums to the scale of the first.
  template <typename Gates>
  DEVICE u32 apply_gate(const Sums<Shape::width>& sums, const Gates& gates, int pair,
                        float between_rows) const {
    const float low = sums.values[2 * pair], high = sums.values[2 * pair + 1];
    const int gate = is_dual<Real> ? pair & ~1 : pair;
    if constexpr (keeps_signs) {
      // Any bit but the sign makes a positive number where it is.
      const int shift = gate % 16 == 15;
      return keep_where_positive<T>(pack<T>(low, high),
                                    gates[gate / 16] >> shift & lowest_bits << (gate % 16 - shift));
    } else if constexpr (Layout::is_relu) {
      return keep_where_positive<T>(pack<T>(low, high), gates.pairs[gate]);
    } else if constexpr (Layout::has_slopes) {
      const Pair slopes = unpack<T>(gates.pairs[gate]);
      if (!is_dual<Real> || pair % 2) return pack<T>(low * slopes.x, high * slopes.y);
      const Pair bends = unpack<T>(gates.pairs[pair | 1]);
      const float* ordinary = sums.values + 2 * (pair | 1);
      return pack<T>(low * slopes.x + ordinary[0] * bends.x * between_rows,
                     high * slopes.y + ordinary[1] * bends.y * between_rows);
    } else {
      return pack<T>(low, high);
    }
  }

 protected:
  static constexpr int forward_bytes = sign_bytes + Layout::activation_bytes;
  Stash<InShared> activations_;  // the signs precede them
  Stash<InShared> deltas_;

 private:
  static constexpr u32 lowest_bits = 0x00010001;  // the smallest positive number in each half

  DEVICE static bool has_values(int layer) {
    return layer >= Layout::first_activation && layer < Layout::last &&
           !Layout::WithoutValues::has(layer);
  }

  DEVICE Signs* signs_of(int layer) const {
    return reinterpret_cast<Signs*>(activations_.bytes - sign_bytes) + layer * group_threads +
           threadIdx.x % group_threads;
  }
};

}  // namespace fusefield
