// The two ways in which a backward pass yields weight gradients.
#pragma once

#include "fusefield/networks/column_sums.cuh"
#include "fusefield/networks/recorder.cuh"
#include "fusefield/verdicts.cuh"

namespace fusefield {

struct WeightGradientArgs {
  float* partials;       // in registers: [block][weight]
  float* bias_partials;  // in registers: [block][bias]
  char* activations;     // spilled: [tile], with the signs
  char* deltas;          // spilled: [tile]
  int* exponents;        // spilled: [tile][matrix]
  Verdicts verdicts;
};

// Stores a pair of OuterSums into a row-major matrix, and returns its larger magnitude.
DEVICE float store_weight_pair(float* matrix, int n_columns, bool transposed, int row, int column,
                               Pair pair) {
  if (transposed) {
    matrix[column * n_columns + row] = pair.x;
    matrix[(column + 1) * n_columns + row] = pair.y;
  } else {
    *reinterpret_cast<Pair*>(matrix + row * n_columns + column) = pair;
  }
  // ptxas balances integer and float units over a whole kernel. With floats here, it would crowd
  // the integer unit in the loop over tiles, which costs deep networks 3%.
  return __uint_as_float(greater(magnitude_bits(pair.x), magnitude_bits(pair.y)));
}

// Where wgmma makes the weight gradients, those of hidden biases come with them; see OuterSums.
template <typename Shape>
constexpr int ones_columns = Shape::has_bias && has_wgmma && Shape::width % 64 == 0 ? 8 : 0;

// wgmma wants 64 rows, so the last matrix is held transposed, unless it reads two operands.
template <typename Shape>
DEVICE constexpr bool is_held_transposed(int layer) {
  return layer == Shape::n_layers && !Shape::last_skips;
}

// The gradients of matrices `Layer` to `Last`.
template <typename Shape, int Layer, int Last, bool IsEmpty = (Layer > Last)>
struct MatrixSums {
  static constexpr int n_values = 0;
  template <typename Visit>
  DEVICE void for_each(Visit) {}
};

template <typename Shape, int Layer, int Last>
struct MatrixSums<Shape, Layer, Last, false> {
  static constexpr int n_neurons = Layer < Shape::n_layers ? Shape::width : Shape::padded_outputs;
  static constexpr bool is_transposed = is_held_transposed<Shape>(Layer);
  using Own = OuterSums<typename Shape::T, is_transposed ? Shape::width : n_neurons,
                        is_transposed ? n_neurons : Shape::matrix_columns(Layer),
                        (Layer < Shape::n_layers) * ones_columns<Shape>,
                        is_transposed ? n_neurons : Shape::own_columns(Layer)>;
  using Later = MatrixSums<Shape, Layer + 1, Last>;
  static constexpr int n_values = Own::n_values + Later::n_values;
  Own own;
  Later later;

  // visit(sums, layer)
  template <typename Visit>
  DEVICE void for_each(Visit visit) {
    visit(own, Layer);
    later.for_each(visit);
  }
};

// Each group keeps the gradients of matrices `First` to `Last` in registers across its tiles, with
// its stash in shared memory. A network that does not fit takes several such passes.
//
// `InPlace` halves the stash, at the cost of more barriers: each matrix is summed as soon as it has
// its deltas, and those of the next then overwrite the activations that it read.
template <typename Shape, typename Activation, typename Real, int First, int Last, bool InPlace,
          bool WithInputs, int Repeats,
          typename Columns =
              StashLayout<Shape, Activation, First, Last, WithInputs, Repeats, ones_columns<Shape>>>
class GradientsInRegisters : public Recorder<Shape, Activation, Real, Columns, true> {
  using AllSums = MatrixSums<Shape, First, Last>;
  // These are the layers whose biases need sums of their own.
  static constexpr int first_summed = ones_columns<Shape> ? Shape::n_layers : First;
  static constexpr int end_bias =
      Last == Shape::n_layers ? Shape::n_biases : Shape::has_bias * (Last + 1) * Shape::width;
  static constexpr int n_summed = greater(end_bias - first_summed * Shape::width, 0);
  using BiasSums = ColumnSums<typename Shape::T, Real, n_summed, n_summed == 16>;
  using Base = Recorder<Shape, Activation, Real, Columns, true>;
  static constexpr int overlap = InPlace * (Last - First) * Shape::width * Columns::column_bytes;
  static_assert(!InPlace || !(Columns::has_slopes || ones_columns<Shape>));

 public:
  static constexpr int bytes_per_group = Base::forward_bytes + Columns::delta_bytes - overlap;

  DEVICE GradientsInRegisters(const WeightGradientArgs& args, char* shared)
      : args_(args), group_(group_index()) {
    this->activations_.bytes = shared + group_ * bytes_per_group + Base::sign_bytes;
    this->deltas_.bytes = this->activations_.bytes + Columns::activation_bytes - overlap;
    for_each_value([](float& value, int) { value = 0.f; });
    sums_.for_each([&](auto&, int layer) { exponents_[layer - First] = exponent_of(0); });
    if constexpr (ones_columns<Shape> > 0) {
      const u32 ones = pack<typename Shape::T>(1.f, 1.f);
      const Operand<8> columns = {ones, is_dual<Real> ? 0 : ones};  // biases have no tangent
      for (int layer = First; layer <= Last; ++layer) {
        const bool ends_in_inputs = layer == 0 || Shape::skips(layer);
        this->activations_.store_pairs(ends_in_inputs
                                           ? Columns::input_column(layer) + Shape::n_inputs
                                           : Columns::activation_column(layer) - 8,
                                       columns);
      }
      sync_threads(1 + group_, group_threads);  // a group without tiles goes straight to `finish`
    }
  }

  DEVICE void begin_tile(int) {}

  // Returns the exponent in which this tile's deltas for matrices `first` to `last` are stashed.
  // All tiles share a matrix's sums, so they share its largest exponent so far.
  DEVICE int settle_exponent(int first, int last, int exponent) {
    const auto for_each_wanted = [&](auto visit) {
      sums_.for_each([&](auto& sums, int layer) {
        if (first <= layer && layer <= last) visit(sums, layer, exponents_[layer - First]);
      });
    };
    int least = non_finite_exponent;
    for_each_wanted([&](auto&, int, int own) {
      exponent = greater(exponent, own), least = lesser(least, own);
    });
    if (exponent > least) {
      for_each_wanted([&](auto& sums, int layer, int& own) {
        scale(sums, layer, power_of_two(own - exponent));
        own = exponent;
      });
    }
    return exponent;
  }

  // Changes nothing once all matrices have settled on one exponent, but tells the compiler so.
  DEVICE void assume_one_exponent() {
#pragma unroll
    for (int& exponent : exponents_) exponent = exponents_[0];
  }

  template <int N>
  DEVICE void record_deltas(int layer, int first, const Operand<N>& deltas) {
    if (InPlace && layer < Last && first == 0) sync_threads(1 + group_, group_threads);
    Base::record_deltas(layer, first, deltas);
    const int n_rows = layer < Shape::n_layers ? Shape::width : Shape::padded_outputs;
    if (InPlace && First < layer && layer <= Last && first + N == n_rows) {
      publish_operands();
      add_matrices(layer, layer);
    }
  }

  DEVICE void end_records() const { publish_operands(); }

  DEVICE void end_tile() {
    if constexpr (Last < 0) return;
    add_matrices(First, InPlace ? First : Last);
    sync_threads(1 + group_, group_threads);
  }

  // Stores the block's sums, and returns the sum of this thread's magnitudes.
  DEVICE float finish() {
    if constexpr (Last < 0) return 0.f;
    sums_.for_each([&](auto& sums, int layer) {
      scale(sums, layer, power_of_two(-delta_scale_exponent(exponents_[layer - First])));
    });
    // The stashes carry all groups' sums to the first group, as many at a time as they hold.
    constexpr int per_round = greater(bytes_per_group / (4 * group_threads), 1);
    float* own = reinterpret_cast<float*>(this->activations_.bytes - Base::sign_bytes) +
                 threadIdx.x % group_threads;
#pragma unroll
    for (int round = 0; round * per_round < AllSums::n_values + BiasSums::n_values; ++round) {
      // One barrier is enough, but compute-sanitizer 2025.3 overlooks it if the groups have passed
      // different numbers of their own.
      if (round > 0) __syncthreads(), __syncthreads();
      for_each_value([&](float& value, int i) {
        if (i / per_round == round && group_ > 0) own[i % per_round * group_threads] = value;
      });
      __syncthreads();
#pragma unroll 1
      for (int other = 1; group_ == 0 && other < blockDim.x / group_threads; ++other) {
        const float* theirs = own + other * bytes_per_group / 4;
        for_each_value([&](float& value, int i) {
          if (i / per_round == round) value += theirs[i % per_round * group_threads];
        });
      }
    }
    if (group_ > 0) return 0.f;

    bias_sums_.join_warps(own, 1);
    float* biases = args_.bias_partials + blockIdx.x * Shape::n_biases;
    float magnitude = bias_sums_.store(biases + first_summed * Shape::width);
    float* partial = args_.partials + blockIdx.x * Shape::n_weights;
    sums_.for_each([&](auto& sums, int layer) {
      sums.for_each_extra([&](int row, float sum) {
        biases[layer * Shape::width + row] = sum;
        magnitude += fabsf(sum);
      });
      sums.for_each_pair([&](int row, int column, Pair pair) {
        magnitude +=
            store_weight_pair(partial + Shape::matrix_offset(layer), Shape::matrix_columns(layer),
                              is_held_transposed<Shape>(layer), row, column, pair);
      });
    });
    return magnitude;
  }

 private:
  // The biases come with the run's first matrix, when all deltas are there.
  DEVICE void add_matrices(int first, int last) {
    sync_threads(1 + group_, group_threads);
    const auto add = [&](auto& sums, int layer) {
      if (layer < first || layer > last) return;
      const auto deltas = this->deltas_.from_column(Columns::delta_column(layer));
      const auto inputs = this->activations_.from_column(Columns::input_column(layer));
      const auto values =
          layer ? this->activations_.from_column(Columns::activation_column(layer - 1)) : inputs;
      is_held_transposed<Shape>(layer) ? sums.add(values, deltas)
                                       : sums.add(deltas, values, inputs);
    };
    if (first == First) {
      bias_sums_.add(this->deltas_.from_column(Columns::delta_column(first_summed)));
    }
    constexpr int last_rows = Shape::last_skips ? Shape::padded_outputs : Shape::width;
    add_outer_products<Shape::width, last_rows>(
        [&](auto visit) { sums_.for_each([&](auto& sums, int) { visit(sums); }); },
        [&] { sums_.for_each(add); });
  }

  template <typename Matrix>
  DEVICE void scale(Matrix& sums, int layer, float factor) {
    sums.scale(factor);
    const int first_bias = (layer - first_summed) * Shape::width;
    const int n_biases = layer < Shape::n_layers ? Shape::width : Shape::padded_outputs;
    bias_sums_.scale_columns(first_bias, first_bias + n_biases, factor);
  }

  template <typename Visit>
  DEVICE void for_each_value(Visit visit) {
    int i = 0;
    const auto visit_all = [&](auto& sums, int) {
#pragma unroll
      for (int v = 0; v < sums.n_values; ++v) visit(sums.values[v], i++);
    };
    sums_.for_each(visit_all);
    visit_all(bias_sums_, 0);
  }

  const WeightGradientArgs& args_;
  const int group_;
  int exponents_[greater(Last - First + 1, 1)];
  AllSums sums_;
  BiasSums bias_sums_;
};

// Stashes go to global memory, where later kernels multiply them. The inputs go along only for
// skip connections and mlp_neuron_gradient; mlp_weight_gradient encodes the first matrix's again.
template <typename Shape, typename Activation, typename Real, bool WithInputs, int Repeats,
          u32 NoValues, u32 NoDeltas>
class SpilledGradients : public Recorder<Shape, Activation, Real,
                                         StashLayout<Shape, Activation, 0, Shape::n_layers,
                                                     WithInputs, Repeats, 0, NoValues, NoDeltas>,
                                         false> {
 public:
  static constexpr int bytes_per_group = 0;

  DEVICE static char* activations_of(const WeightGradientArgs& args, int tile) {
    return args.activations + i64(tile) * SpilledGradients::forward_bytes +
           SpilledGradients::sign_bytes;
  }

  DEVICE static char* deltas_of(const WeightGradientArgs& args, int tile) {
    return args.deltas + i64(tile) * SpilledGradients::Layout::delta_bytes;
  }

  DEVICE static int* exponents_of(const WeightGradientArgs& args, int tile) {
    return args.exponents + tile * (Shape::n_layers + 1);
  }

  DEVICE SpilledGradients(const WeightGradientArgs& args, char*) : args_(args) {}

  DEVICE void begin_tile(int tile) {
    tile_ = tile;
    this->activations_.bytes = activations_of(args_, tile);
    this->deltas_.bytes = deltas_of(args_, tile);
  }

  DEVICE int settle_exponent(int first, int last, int exponent) const {
    constexpr int n_matrices = Shape::n_layers + 1;
#pragma unroll
    for (int start = 0; start < n_matrices; start += group_threads) {
      const int layer = start + threadIdx.x % group_threads;
      if (first <= layer && layer <= last) exponents_of(args_, tile_)[layer] = exponent;
    }
    return exponent;
  }

  DEVICE void end_records() const {}
  DEVICE void end_tile() const {}
  DEVICE float finish() const { return 0.f; }

 private:
  const WeightGradientArgs& args_;
  int tile_;
};

}  // namespace fusefield
