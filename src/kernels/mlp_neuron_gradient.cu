// The gradients of the two matrices around a hidden layer that mlp_backward did not spill. The
// layer's activations and deltas are computed again, from the stashes of its two neighbours.
//
// A warp has 16 of the layer's neurons, and the sums for their incoming and outgoing weights. In
// its products the rows are neurons and the columns samples, so each result is the left operand of
// the next product, and never leaves the registers.
//
// blockIdx.y is some neurons of one of the layers `first_layer`, `first_layer` + 2, and so on.
// blockIdx.x is a share of the tiles, which stream through shared memory. Each block writes a
// partial sum.
#include "fusefield/networks/forward.cuh"
#include "fusefield/networks/weight_gradients.cuh"

namespace fusefield {

// The `Columns` weights on one side of each of a group's neurons: in shared memory for wgmma, and
// else in registers.
template <typename T, int Columns>
class NeuronWeights {
 public:
  static constexpr int shared_bytes = has_wgmma * Columns * Blocked<tile_rows>::column_stride / 8;

  // weight(neuron, column) counts within the group.
  template <typename Weight>
  DEVICE NeuronWeights(char* shared, Weight weight) : shared_{{shared}} {
#pragma unroll
    for (int i = 0; i < own_.n_pairs; ++i) {
      const int neuron = row_of_pair(i), column = column_of_pair(i);
      own_.pairs[i] = pack<T>(weight(neuron, column), weight(neuron, column + 1));
    }
    if constexpr (has_wgmma) shared_.store_pairs(0, own_);
  }

  // Starts sums = the weights times the transpose of some of a tile's rows.
  template <int Samples>
  DEVICE void start(Sums<Samples>& sums, const char* rows) const {
    constexpr int stride = Blocked<tile_rows>::column_stride;
#if FUSEFIELD_ARCH == 90
    const u64 a = operand_descriptor(shared_.bytes, stride, block_bytes);
    const u64 b = operand_descriptor(rows, stride, block_bytes);
    static_for<Columns / 16>([&](auto step) {
      constexpr int offset = 2 * decltype(step)::value * stride;
      wgmma_from_shared<T, Samples, offset != 0>(sums.values, advance_descriptor(a, offset),
                                                 advance_descriptor(b, offset));
    });
#else
    start_product<T, false, false, stride, block_bytes>(sums, own_, rows);
#endif
  }

 private:
  Stash<true> shared_;
  Operand<Columns> own_;
};

// Each neuron has `Incoming` and `Outgoing` weights.
template <typename Shape, typename Activation, typename Spilled, int Incoming, int Outgoing,
          int Groups, int Stages, int SharedBytes>
struct MlpNeuronGradient {
  static constexpr int min_blocks = 1;
  using T = typename Shape::T;
  using Layout = typename Spilled::Layout;
  static constexpr int width = Shape::width, threads = Groups * group_threads;
  static constexpr int column_bytes = Layout::column_bytes;
  static constexpr int stage_bytes = (Incoming + Outgoing) * column_bytes;
  static constexpr int weight_bytes = NeuronWeights<T, Incoming + Outgoing>::shared_bytes;
  static_assert(Stages * stage_bytes + Groups * weight_bytes == SharedBytes);
  static constexpr int blocks_per_layer = ceil_div(width, tile_rows* Groups);
  // Beside weights, registers hold only part of a tile.
  static constexpr int samples_at_once = has_wgmma ? tile_rows : tile_rows / 2;
  using Neurons = Sums<samples_at_once>;
  using Packed = Operand<samples_at_once>;

  struct Args {
    SampleCount n_samples;
    const float* params;
    WeightGradientArgs gradients;  // with partial sums for these layers' matrices alone
    int first_layer;
  };

  // The sums of a warp's neurons. Those of the next layer's biases belong to the whole group.
  struct Totals {
    Sums<Incoming> incoming;
    Sums<8> biases;
    Sums<Outgoing> outgoing;
    ColumnSums<T, float, Shape::has_bias * Outgoing> next_biases;
    int incoming_exponent = exponent_of(0), outgoing_exponent = exponent_of(0);

    DEVICE void scale_incoming(float factor) {
      for (int row = 0; row < 2; ++row)
        scale_row(incoming, row, factor), scale_row(biases, row, factor);
    }

    DEVICE void scale_outgoing(float factor) {
      for (int row = 0; row < 2; ++row) scale_row(outgoing, row, factor);
      next_biases.scale(factor);
    }
  };

  DEVICE static void run(const Args& args) {
    const int layer = args.first_layer + 2 * (blockIdx.y / blocks_per_layer);
    const int first_neuron = tile_rows * (blockIdx.y % blocks_per_layer * Groups + group_index());
    // The last tiles come first, while they are still in the cache.
    const int start = count_tiles<float>(args.n_samples) - 1 - blockIdx.x, step = gridDim.x;
    const auto stage = [](int i) { return shared_memory<char>() + i % Stages * stage_bytes; };
    const int activation_column = layer ? Layout::activation_column(layer - 1) : 0;
    const auto activations = [&](int tile) {
      return Spilled::activations_of(args.gradients, tile) + activation_column * column_bytes;
    };
    const auto deltas = [&](int tile) {
      return Spilled::deltas_of(args.gradients, tile) +
             Layout::delta_column(layer + 1) * column_bytes;
    };
    const auto start_copy = [&](int i) {
      if (const int tile = start - i * step; tile >= 0) {
        const int next = greater(tile - step, 0);
        BlockCopy<threads, Incoming * column_bytes>().start(stage(i), activations(tile),
                                                            activations(next));
        BlockCopy<threads, Outgoing * column_bytes>().start(stage(i) + Incoming * column_bytes,
                                                            deltas(tile), deltas(next));
      }
      commit_copies();
    };
#pragma unroll 1
    for (int i = 0; i < Stages - 1; ++i) start_copy(i);

    // Rows past the layer's end repeat its last neuron, and are not stored.
    const auto neuron = [&](int row) { return lesser(first_neuron + row, width - 1); };
    const float* matrices = row_of<16>(args.params, Shape::matrix_offset(layer) / 16);
    char* own = shared_memory<char>() + Stages * stage_bytes + group_index() * weight_bytes;
    const NeuronWeights<T, Incoming> incoming(
        own, [&](int row, int column) { return matrices[neuron(row) * Incoming + column]; });
    const NeuronWeights<T, Outgoing> outgoing(
        own + incoming.shared_bytes,
        [&](int row, int column) { return matrices[(Incoming + column) * width + neuron(row)]; });
    float biases[2] = {};
    for (int row = 0; Shape::has_bias && row < 2; ++row) {
      biases[row] = args.params[Shape::n_weights + layer * width + neuron(row_of_pair(row))];
    }

    Totals totals = {};
    const auto exponent_at = [&](int tile) {
      return tile < 0 ? 0 : Spilled::exponents_of(args.gradients, tile)[layer + 1];
    };
    int largest = exponent_of(0), next_exponent = exponent_at(start);
#pragma unroll 1
    for (int i = 0, tile = start; tile >= 0; ++i, tile -= step) {
      const int exponent = next_exponent;
      next_exponent = exponent_at(tile - step);
      await_stage<Stages>([&] { start_copy(i + Stages - 1); });

      // As in mlp_weight_gradient, the outgoing sums follow each tile's scale.
      largest = greater(largest, exponent);
      if (exponent < largest - 60) continue;
      if (exponent != totals.outgoing_exponent) {
        totals.scale_outgoing(power_of_two(totals.outgoing_exponent - exponent));
        totals.outgoing_exponent = exponent;
      }
      if (first_neuron == 0) totals.next_biases.add({stage(i) + Incoming * column_bytes});
#pragma unroll 1
      for (int first = 0; first < tile_rows; first += samples_at_once) {
        add_samples(totals, stage(i) + first / 8 * block_bytes, incoming, outgoing, biases);
      }
    }
    args.gradients.verdicts.judge(store(args, totals, layer, first_neuron));
  }

  // `rows` are where the samples start in a stage.
  DEVICE static void add_samples(Totals& totals, const char* rows,
                                 const NeuronWeights<T, Incoming>& incoming,
                                 const NeuronWeights<T, Outgoing>& outgoing,
                                 const float (&biases)[2]) {
    constexpr int stride = Blocked<tile_rows>::column_stride;
    const char* next_deltas = rows + Incoming * column_bytes;
    Neurons sums;
    Packed values, slopes, deltas;
    begin_products();
    incoming.start(sums, rows);
    end_products();
    await_products<0>(sums.values);
#pragma unroll
    for (int i = 0; i < values.n_pairs; ++i) {
      float low = sums.values[2 * i], high = sums.values[2 * i + 1];
      if constexpr (Shape::has_bias) low += biases[i % 2], high += biases[i % 2];
      const Taylor a = Activation::at(low), b = Activation::at(high);
      values.pairs[i] = Layout::is_relu ? pack_relu<T>(low, high) : pack<T>(a.value, b.value);
      slopes.pairs[i] = pack<T>(a.slope, b.slope);
    }

    begin_products(values.pairs, totals.outgoing.values);
    outgoing.start(sums, next_deltas);
    end_products();
    start_product<T, true, true, block_bytes, stride>(totals.outgoing, values, next_deltas);
    end_products();
    await_products<1>(sums.values);
    const float factor = settle_scale(totals, sums);
#pragma unroll
    for (int i = 0; i < deltas.n_pairs; ++i) {
      const Pair slope = Layout::has_slopes ? unpack<T>(slopes.pairs[i]) : Pair{1.f, 1.f};
      deltas.pairs[i] =
          pack<T>(sums.values[2 * i] * factor * slope.x, sums.values[2 * i + 1] * factor * slope.y);
      if (Layout::is_relu)
        deltas.pairs[i] = keep_where_positive<T>(deltas.pairs[i], values.pairs[i]);
    }
    if constexpr (Shape::has_bias) {
      const u32 ones[2] = {pack<T>(1.f, 1.f), pack<T>(1.f, 1.f)};
#pragma unroll
      for (int i = 0; i < deltas.n_pairs; i += 4)
        mma<T>(totals.biases.values, deltas.pairs + i, ones);
    }

    begin_products(deltas.pairs, totals.incoming.values);
    start_product<T, true, true, block_bytes, stride>(totals.incoming, deltas, rows);
    end_products();
    await_products<0>(totals.incoming.values, totals.outgoing.values, values.pairs, deltas.pairs);
  }

  // A warp's deltas share the scale of its largest so far. Returns the factor that gives it to
  // `sums`, which have that of the next layer's deltas.
  DEVICE static float settle_scale(Totals& totals, const Neurons& sums) {
    const u32 largest =
        warp_max(magnitude_bits(fmaxf(largest_in_row(sums, 0), largest_in_row(sums, 1))));
    const int given = delta_scale_exponent(totals.outgoing_exponent);
    const int exponent = lesser(exponent_of(largest) - given, 127);
    if (exponent > totals.incoming_exponent) {
      totals.scale_incoming(power_of_two(totals.incoming_exponent - exponent));
      totals.incoming_exponent = exponent;
    }
    return power_of_two(delta_scale_exponent(totals.incoming_exponent) - given);
  }

  // Returns the sum of this thread's magnitudes.
  DEVICE static float store(const Args& args, Totals& totals, int layer, int first_neuron) {
    totals.scale_incoming(power_of_two(-delta_scale_exponent(totals.incoming_exponent)));
    totals.scale_outgoing(power_of_two(-delta_scale_exponent(totals.outgoing_exponent)));
    const int n_layers = gridDim.y / blocks_per_layer;
    const i64 place = blockIdx.x * n_layers + blockIdx.y / blocks_per_layer;
    float* matrices = args.gradients.partials + place * width * (Incoming + Outgoing);
    float* biases = args.gradients.bias_partials + place * (width + Outgoing);

    float magnitude = first_neuron == 0 ? totals.next_biases.store(biases + width) : 0.f;
    if (first_neuron + row_of_pair(0) >= width) return magnitude;
    const auto store_all = [&](const auto& sums, float* matrix, int n_columns, bool transposed) {
#pragma unroll
      for (int i = 0; i < sums.n_pairs; ++i) {
        magnitude +=
            store_weight_pair(matrix, n_columns, transposed, first_neuron + row_of_pair(i),
                              column_of_pair(i), {sums.values[2 * i], sums.values[2 * i + 1]});
      }
    };
    store_all(totals.incoming, matrices, Incoming, false);
    store_all(totals.outgoing, matrices + width * Incoming, width, true);
    for (int row = 0; Shape::has_bias && row < 2 && column_of_pair(0) == 0; ++row) {
      biases[first_neuron + row_of_pair(row)] = totals.biases.values[2 * row];
      magnitude += fabsf(totals.biases.values[2 * row]);
    }
    return magnitude;
  }
};

}  // namespace fusefield
