// A whole network's backward pass. It runs the forward pass again, which is cheaper than storing
// it, and with a loss as its head is a complete training pass. Only if it would
// spill the activations anyway may mlp_forward have `Recorded` them. Work maps to threads as there.
// In dual numbers it is the second-order pass.
#include "fusefield/networks/heads.cuh"
#include "fusefield/networks/weight_gradients.cuh"

namespace fusefield {

// Where the loss's derivative by the network's inputs goes.
struct NoTail {
  static constexpr int n_columns = 0;
};

// A plane for each of the first `Columns` columns, for the encoding's kernels.
template <int Columns>
struct PlanesTail {
  static constexpr int n_columns = Columns;

  template <int N, typename Real>
  DEVICE static void store(const DualArray<float>& planes, int stride, Rows<Real> rows, int first,
                           const Sums<N>& sums) {
    if (rows.first >= stride) return;  // planes are whole tiles long
    const int offset = (first + column_of_pair(0)) * stride + rows.first;
    float* const of_row[2] = {(is_dual<Real> ? planes.tangents : planes.values) + offset,
                              planes.values + offset + rows.distance};
#pragma unroll
    for (int v = 0; v < sums.n_values; ++v) {
      const int column = v / 4 * 8 + v % 2;
      if (first + column + column_of_pair(0) < Columns) {
        of_row[v / 2 % 2][column * stride] = sums.values[v];
      }
    }
  }
};

// Rows of `Columns`: the input gradient itself, where the encoding changes nothing.
template <int Columns>
struct RowsTail {
  static constexpr int n_columns = Columns;

  template <int N>
  DEVICE static void store(const DualArray<float>& matrix, int, Rows<float> rows, int first,
                           const Sums<N>& sums) {
    store_rows<Columns>(matrix.values, rows, first, sums);
  }
};

template <typename Shape, typename Encoding, typename Activation, typename Weights,
          typename Gradients, typename Head, typename Tail, bool Recorded, int Groups,
          int SharedBytes>
struct MlpBackward {
  static constexpr int min_blocks = 1;
  using T = typename Shape::T;
  using Real = typename Gradients::Real;
  static constexpr int width = Shape::width, n_layers = Shape::n_layers;
  static constexpr int lowest = Gradients::Layout::first;  // the pass goes back no further
  // With so few outputs, the head loads before the forward pass and never waits.
  static constexpr int early_columns = 16;
  // Hopper's cache holds one tile of wider inputs per group, so the next comes once this is read.
  static constexpr bool prefetches_late =
      has_wgmma && Encoding::reads_inputs && 4 * Encoding::n_inputs > max_prefetched_row_bytes;
  static constexpr bool head_in_bulk = !prefetches_late;  // beside that, it measured 2% slower
  static constexpr int maxima_offset = Weights::bytes + Groups * Gradients::bytes_per_group;
  static_assert(maxima_offset + Groups * 32 == SharedBytes);

  struct Args {
    Batch batch;
    WeightArgs weights;
    HeadArgs head;
    WeightGradientArgs gradients;
    DualArray<float> tail;
    int clears_verdicts;
  };

  DEVICE static void run(const Args& args) {
    const int n = args.batch.n_samples, group = group_index();
    Head head(args.head);
    if (Head::judges && args.clears_verdicts) args.gradients.verdicts.clear();

    const int first_tile = group * gridDim.x + blockIdx.x;
    head.template prefetch<head_in_bulk>(first_tile, n);
    auto first_chunk = encode_first_chunk<Encoding>(args.batch, Rows<Real>(first_tile, n));
    Weights weights(args.weights);
    Gradients gradients(args.gradients, shared_memory<char>() + Weights::bytes);
    int parity = 0;
    float tail_magnitude = 0.f;

    for_each_tile<Real, Weights::couples_groups>(n, [&](int tile, int next_tile) {
      if (!Recorded) prefetch_inputs<Encoding, Real, true>(args.batch, next_tile);
      head.template prefetch<head_in_bulk>(next_tile, n);
      const Rows<Real> rows(tile, n);
      const int tangent_exponent = rows.tangent_exponent(args.batch);
      gradients.begin_tile(tile);
      const auto early = head.template load<early_columns>(rows, 0);
      Operand<width> hidden;
      if constexpr (Recorded) {
        hidden = gradients.load_last_layer();
      } else {
        hidden = run_hidden_layers<Shape, Encoding, Activation>(args.batch, rows, first_chunk,
                                                                weights, gradients);
        if constexpr (prefetches_late) {
          prefetch_rows<Encoding::n_inputs, Real, true, 2048 / Groups>(args.batch.x.values,
                                                                       next_tile, n);
        }
      }

      const auto choose_scales = [&](const u32(&largest)[2]) {
        int row_exponents[2];
        u32 of_tile = 0;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          u32 of_row = greater(largest[row], __shfl_xor_sync(all_lanes, largest[row], 1));
          of_row = greater(of_row, __shfl_xor_sync(all_lanes, of_row, 2));
          row_exponents[row] = exponent_of(of_row);
          // Inf and NaN must neither drown the other samples nor make their tile look negligible.
          const bool is_finite = row_exponents[row] != non_finite_exponent;
          of_tile = greater(of_tile, is_finite ? of_row : magnitude_bits(1.f));
        }
        // The second row flows into the first at every activation.
        if (is_dual<Real>) row_exponents[0] = greater(row_exponents[0], row_exponents[1]);
        const int exponent = exponent_of(group_max(of_tile, group, parity ^= 1));
        gradients.scales.set(row_exponents, gradients.settle_exponent(exponent));
      };
      Sums<width> sums = through_outputs(hidden, rows, tangent_exponent, weights, gradients, head,
                                         early, choose_scales);

      Operand<width> deltas;
      if constexpr (lowest < n_layers) through_hidden_layers(deltas, sums, weights, gradients);
      gradients.end_records();

      if constexpr (Tail::n_columns > 0) {
        for_each_chunk<Shape::n_inputs>([&](int first, auto columns) {
          Sums<decltype(columns)::value> dL_dinputs;
          multiply<T, true, false>(dL_dinputs, deltas,
                                   {weights.acquire(Shape::input_panel(first))});
#pragma unroll
          for (int v = 0; v < dL_dinputs.n_values; ++v) {
            float& value = dL_dinputs.values[v];
            value *= gradients.scales.unit(v / 2);
            if (is_dual<Real> && v / 2 % 2) value *= power_of_two(-tangent_exponent);
            if (Head::judges) tail_magnitude += fabsf(value);
          }
          Tail::store(args.tail, args.batch.stride, rows, first, dL_dinputs);
        });
      }
      first_chunk = encode_first_chunk<Encoding>(args.batch, Rows<Real>(next_tile, n));
      gradients.end_tile();
    });
    weights.finish();
    const float loss_magnitude = head.finish();
    if (Head::judges) args.gradients.verdicts.judge(loss_magnitude + tail_magnitude);
    const float gradient_magnitude = gradients.finish();
    if (Head::judges) args.gradients.verdicts.judge(gradient_magnitude);
  }

  // From the derivative by the last hidden layer to the deltas of layer `lowest`.
  DEVICE static void through_hidden_layers(Operand<width>& deltas, Sums<width>& sums,
                                           Weights& weights, Gradients& gradients) {
    auto gates = gradients.load_gates(n_layers - 1);
    const auto deactivate = [&] {
#pragma unroll
      for (int i = 0; i < deltas.n_pairs; ++i)
        deltas.pairs[i] = gradients.apply_gate(sums, gates, i);
    };
    for_each_later_layer<n_layers - lowest>([&](int step) {
      const int layer = n_layers - step;
      deactivate();
      constexpr bool gates_fit_beside = sizeof(gates) <= 128;
      if (gates_fit_beside) gates = gradients.load_gates(layer - 1);
      Shape::for_each_part([&](auto first, auto columns) {
        constexpr int n_columns = decltype(columns)::value;
        auto& part = sums.template columns_from<n_columns>(first.value);
        const auto& recorded = deltas.template columns_from<n_columns>(first.value);
        char* panel = weights.acquire(Shape::hidden_panel(layer, first.value));
        staggered<Weights>([&] { gradients.record_deltas(layer, first.value, recorded); },
                           [&] { multiply<T, true, false>(part, deltas, {panel}); });
      });
      if (!gates_fit_beside) gates = gradients.load_gates(layer - 1);
    });
    deactivate();
    gradients.record_deltas(lowest, 0, deltas);
  }

  // From the last hidden layer to the loss's scaled derivative by it.
  template <typename Loaded, typename ChooseScales>
  DEVICE static Sums<width> through_outputs(Operand<width>& hidden, Rows<Real> rows,
                                            int tangent_exponent, Weights& weights,
                                            Gradients& gradients, Head& head, const Loaded& early,
                                            ChooseScales choose_scales) {
    constexpr bool several_chunks = Shape::n_output_chunks > 1;
    const auto deltas_of = [&](char* panel, int first, auto columns, bool counts) {
      constexpr int n_columns = decltype(columns)::value;
      const auto loaded = [&] {
        if constexpr (Shape::padded_outputs == early_columns) {
          return early;
        } else {
          return head.template load<n_columns>(rows, first);
        }
      }();
      Sums<n_columns> outputs;
      if constexpr (Head::needs_outputs) {
        weights.template begin_layer<Real>(outputs, n_layers * width + first, hidden, panel);
      }
      return head.to_deltas(outputs, loaded, rows, tangent_exponent, first, counts);
    };
    u32 largest[2] = {};
    const auto note_largest = [&](const auto& deltas) {
#pragma unroll
      for (int v = 0; v < deltas.n_values; ++v) {
        largest[v / 2 % 2] = greater(largest[v / 2 % 2], magnitude_bits(deltas.values[v]));
      }
    };

    // The scales need all outputs. If they do not fit in registers, they are computed twice.
    Sums<width> sums = {};
    if constexpr (several_chunks) {
      for_each_chunk<Shape::padded_outputs>([&](int first, auto columns) {
        note_largest(deltas_of(weights.acquire(Shape::output_panel(first)), first, columns, false));
      });
      choose_scales(largest);
    }
    for_each_chunk<Shape::padded_outputs>([&](int first, auto columns) {
      char* panel = weights.acquire(Shape::output_panel(first));
      const auto deltas = deltas_of(panel, first, columns, true);
      if constexpr (!several_chunks) {
        note_largest(deltas);
        choose_scales(largest);
      }
      Operand<decltype(columns)::value> scaled;
#pragma unroll
      for (int i = 0; i < scaled.n_pairs; ++i) {
        const float scale = gradients.scales.scale(i);
        scaled.pairs[i] = pack<T>(deltas.values[2 * i] * scale, deltas.values[2 * i + 1] * scale);
      }
      gradients.record_deltas(n_layers, first, scaled);
      if constexpr (lowest < n_layers) multiply<T, true, several_chunks>(sums, scaled, {panel});
    });
    return sums;
  }

  // Tiles alternate between two places, so that one barrier per tile is enough.
  DEVICE static u32 group_max(u32 value, int group, int parity) {
    u32* maxima = shared_memory<u32>() + maxima_offset / 4 + 8 * group + 4 * parity;
    value = warp_max(value);
    if (lane_index() == 0) maxima[warp_in_group()] = value;
    sync_threads(1 + group, group_threads);
    const Vector<u32, 4> all = load_vector<4>(maxima);
    return greater(greater(all[0], all[1]), greater(all[2], all[3]));
  }
};

}  // namespace fusefield
