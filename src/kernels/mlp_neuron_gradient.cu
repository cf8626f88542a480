// The gradients of the two matrices around a hidden layer that mlp_backward did not spill. The
// layer's activations and deltas are computed again, from the stashes of its two neighbours.
//
// A warp has 16 of the layer's neurons, and the sums for their incoming and outgoing weights. In
// its products the rows are neurons and the columns samples, so each result is the left operand of
// the next product, and never leaves the registers.
//
// A block has some neurons of one layer, and a share of the tiles, which stream through shared
// memory. It writes a partial sum. One launch takes all layers, since a block's start and end cost
// as much as a dozen tiles.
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

// A layer's blocks. Its `kind` is one of MlpNeuronGradient's.
struct NeuronJob {
  float* partials;  // [share][parameter of the layer's two matrices]
  float* bias_partials;
  int first_block, n_shares;
  int layer, kind;
};

// Each neuron has `Incoming` and `Outgoing` weights, of which the last `Skipping` incoming ones are
// for the network's inputs. If the next matrix has `NextSkipping` columns for those, each group
// sums the rows of them that have the numbers of its own neurons.
template <typename Shape, typename Activation, typename Spilled, int Incoming, int Outgoing,
          int Skipping, int NextSkipping, int SamplesAtOnce, int Groups, int Stages,
          int SharedBytes>
struct NeuronSums {
  using T = typename Shape::T;
  using Layout = typename Spilled::Layout;
  static constexpr int width = Shape::width, threads = Groups * group_threads;
  static constexpr int column_bytes = Layout::column_bytes;
  // A stage has the layer before, the inputs for skip connections, and the next layer's deltas.
  static constexpr int n_previous = Incoming - Skipping, n_inputs = greater(Skipping, NextSkipping);
  static constexpr int inputs_offset = n_previous * column_bytes;
  static constexpr int deltas_offset = inputs_offset + n_inputs * column_bytes;
  static constexpr int stage_bytes = deltas_offset + Outgoing * column_bytes;
  static constexpr int next_columns = width + NextSkipping;
  static constexpr int next_rows = lesser(tile_rows, Outgoing);  // that a group sums
  static constexpr int weight_bytes = NeuronWeights<T, Incoming + Outgoing>::shared_bytes;
  static_assert(Stages * stage_bytes + Groups * weight_bytes == SharedBytes);
  static constexpr int blocks_per_layer = ceil_div(width, tile_rows* Groups);
  using Neurons = Sums<SamplesAtOnce>;
  using Packed = Operand<SamplesAtOnce>;

  // The sums of a warp's neurons. Those of the next layer's biases belong to the whole group.
  struct Totals {
    Sums<Incoming> incoming;
    Sums<8> biases;
    Sums<Outgoing> outgoing;
    ColumnSums<T, float, Shape::has_bias * Outgoing> next_biases;
    OuterSums<T, next_rows, greater(NextSkipping, 16)> next_skipping;
    int incoming_exponent = exponent_of(0), outgoing_exponent = exponent_of(0);

    DEVICE void scale_incoming(float factor) {
      for (int row = 0; row < 2; ++row)
        scale_row(incoming, row, factor), scale_row(biases, row, factor);
    }

    DEVICE void scale_outgoing(float factor) {
      for (int row = 0; row < 2; ++row) scale_row(outgoing, row, factor);
      next_biases.scale(factor), next_skipping.scale(factor);
    }
  };

  // What a block has of its job.
  struct Place {
    const NeuronJob& job;
    int share, first_neuron;
  };

  template <typename Args>
  DEVICE static Place place_of(const Args& args, u32 block) {
    const NeuronJob& job = job_of_block(args.jobs, block);
    const u32 own = block - job.first_block;
    return {job, int(own / blocks_per_layer),
            tile_rows * int(own % blocks_per_layer * Groups + group_index())};
  }

  template <typename Args>
  DEVICE static void run(const Args& args) {
    const Place place = place_of(args, blockIdx.x);
    const int layer = place.job.layer, first_neuron = place.first_neuron;
    // The last tiles come first, while they are still in the cache.
    const int start = count_tiles<float>(args.n_samples) - 1 - place.share,
              step = place.job.n_shares;
    const auto stage = [](int i) { return shared_memory<char>() + i % Stages * stage_bytes; };
    const int activation_column = layer ? Layout::activation_column(layer - 1) : 0;
    const auto inputs = [&](int tile) { return Spilled::activations_of(args.gradients, tile); };
    const auto activations = [&](int tile) {
      return inputs(tile) + activation_column * column_bytes;
    };
    const auto deltas = [&](int tile) {
      return Spilled::deltas_of(args.gradients, tile) +
             Layout::delta_column(layer + 1) * column_bytes;
    };
    const auto start_copy = [&](int i, int tile) {
      if (tile >= 0) {
        const int next = greater(tile - step, 0);
        BlockCopy<threads, inputs_offset>().start(stage(i), activations(tile), activations(next));
        if constexpr (n_inputs > 0) {
          BlockCopy<threads, n_inputs * column_bytes>().start(stage(i) + inputs_offset,
                                                              inputs(tile), inputs(next));
        }
        BlockCopy<threads, Outgoing * column_bytes>().start(stage(i) + deltas_offset, deltas(tile),
                                                            deltas(next));
      }
      commit_copies();
    };
#pragma unroll 1
    for (int i = 0; i < Stages - 1; ++i) start_copy(i, start - i * step);

    // Rows past the layer's end repeat its last neuron, and are not stored.
    const auto neuron = [&](int row) { return lesser(first_neuron + row, width - 1); };
    const float* matrices = row_of<16>(args.params, Shape::matrix_offset(layer) / 16);
    char* own = shared_memory<char>() + Stages * stage_bytes + group_index() * weight_bytes;
    const NeuronWeights<T, Incoming> incoming(
        own, [&](int row, int column) { return matrices[neuron(row) * Incoming + column]; });
    const NeuronWeights<T, Outgoing> outgoing(
        own + incoming.shared_bytes, [&](int row, int column) {
          return matrices[Incoming * width + column * next_columns + neuron(row)];
        });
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
      await_stage<Stages>([&] { start_copy(i + Stages - 1, tile - (Stages - 1) * step); });

      // As in mlp_weight_gradient, the outgoing sums follow each tile's scale.
      largest = greater(largest, exponent);
      if (exponent < largest - 60) continue;
      if (exponent != totals.outgoing_exponent) {
        totals.scale_outgoing(power_of_two(totals.outgoing_exponent - exponent));
        totals.outgoing_exponent = exponent;
      }
      const Blocked<tile_rows> next_deltas = {stage(i) + deltas_offset};
      if (first_neuron == 0) totals.next_biases.add(next_deltas);
      if constexpr (NextSkipping > 0) {
        const auto own_deltas = next_deltas.from_column(first_whole(first_neuron));
        add_outer_products<next_rows>(
            [&](auto visit) { visit(totals.next_skipping); },
            [&] { totals.next_skipping.add(own_deltas, {stage(i) + inputs_offset}); });
      }
#pragma unroll 1
      for (int first = 0; first < tile_rows; first += SamplesAtOnce) {
        add_samples(totals, stage(i) + first / 8 * block_bytes, incoming, outgoing, biases);
      }
    }
    // The shuffle has the compiler find the place again, rather than hold it in registers.
    const Place again = place_of(args, __shfl_sync(all_lanes, blockIdx.x, 0));
    args.gradients.verdicts.judge(store(again.job, totals, again.share, again.first_neuron));
  }

  // A group near the next matrix's end starts earlier, so that it has as many rows as the others.
  DEVICE static int first_whole(int first_neuron) {
    return lesser(first_neuron, Outgoing - next_rows);
  }

  // `rows` are where the samples start in a stage.
  DEVICE static void add_samples(Totals& totals, const char* rows,
                                 const NeuronWeights<T, Incoming>& incoming,
                                 const NeuronWeights<T, Outgoing>& outgoing,
                                 const float (&biases)[2]) {
    constexpr int stride = Blocked<tile_rows>::column_stride;
    const char* next_deltas = rows + deltas_offset;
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
  DEVICE static float store(const NeuronJob& job, Totals& totals, i64 share, int first_neuron) {
    totals.scale_incoming(power_of_two(-delta_scale_exponent(totals.incoming_exponent)));
    totals.scale_outgoing(power_of_two(-delta_scale_exponent(totals.outgoing_exponent)));
    float* matrices = job.partials + share * (width * Incoming + Outgoing * next_columns);
    float* next_matrix = matrices + width * Incoming;
    float* biases = job.bias_partials + share * (width + Outgoing);

    float magnitude = first_neuron == 0 ? totals.next_biases.store(biases + width) : 0.f;
    totals.next_skipping.for_each_pair([&](int row, int column, Pair pair) {
      row += first_whole(first_neuron);
      if (!NextSkipping || row < first_neuron) return;
      magnitude += store_weight_pair(next_matrix, next_columns, false, row, width + column, pair);
    });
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
    store_all(totals.outgoing, next_matrix, next_columns, true);
    for (int row = 0; Shape::has_bias && row < 2 && column_of_pair(0) == 0; ++row) {
      biases[first_neuron + row_of_pair(row)] = totals.biases.values[2 * row];
      magnitude += fabsf(totals.biases.values[2 * row]);
    }
    return magnitude;
  }
};

// `Kinds` are the layers' different NeuronSums.
template <int Jobs, typename... Kinds>
struct MlpNeuronGradient {
  static constexpr int min_blocks = 1;

  struct Args {
    SampleCount n_samples;
    const float* params;
    WeightGradientArgs gradients;
    NeuronJob jobs[Jobs];
  };

  DEVICE static void run(const Args& args) {
    const int own_kind = job_of_block(args.jobs).kind;
    int kind = 0;
    ((own_kind == kind++ ? Kinds::run(args) : void()), ...);
  }
};

}  // namespace fusefield
