// A whole network's backward pass. It runs the forward pass again, which is cheaper than storing
// it, and with a loss as its head is a complete training pass. Only if it would
// spill the activations anyway may mlp_forward have `Recorded` them. Work maps to threads as there.
// In dual numbers it is the second-order pass.
//
// float16 deltas get a new scale at every layer. A piecewise linear network has about the same gain
// for all samples, so once a tile has shown that gain to be moderate, its group saves that work.
#include "fusefield/networks/heads.cuh"
#include "fusefield/networks/weight_gradients.cuh"

namespace fusefield {

// Where the loss's derivative by the network's inputs goes. With skip connections it comes in
// several terms, and a thread `adds` each to what it stored before.
struct NoTail {
  static constexpr int n_columns = 0;

  // NVRTC 12.1 looks this up even in a discarded branch, if that is within a generic lambda.
  template <typename... Unused>
  DEVICE static void store(const Unused&...) {}
};

// A plane for each of the first `Columns` columns, for the encoding's kernels.
template <int Columns>
struct PlanesTail {
  static constexpr int n_columns = Columns;

  template <int N, typename Real>
  DEVICE static void store(const DualArray<float>& planes, int stride, Rows<Real> rows, int first,
                           Sums<N> sums, bool adds) {
    if (rows.first >= stride) return;  // planes are whole tiles long
    const int offset = (first + column_of_pair(0)) * stride + rows.first;
    float* const of_row[2] = {(is_dual<Real> ? planes.tangents : planes.values) + offset,
                              planes.values + offset + rows.distance};
    const auto for_each_place = [&](auto visit) {
#pragma unroll
      for (int v = 0; v < sums.n_values; ++v) {
        const int column = v / 4 * 8 + v % 2;
        if (first + column + column_of_pair(0) < Columns) {
          visit(of_row[v / 2 % 2][column * stride], sums.values[v]);
        }
      }
    };
    if (adds) for_each_place([](float& place, float& value) { value += place; });
    for_each_place([](float& place, float& value) { place = value; });
  }
};

// Rows of `Columns`: the input gradient itself, where the encoding changes nothing.
template <int Columns>
struct RowsTail {
  static constexpr int n_columns = Columns;

  template <int N>
  DEVICE static void store(const DualArray<float>& matrix, int, Rows<float> rows, int first,
                           Sums<N> sums, bool adds) {
    for_each_value<N, Columns>(first, [&](int pair, int column, int v) {
      if (!adds || !rows.exists(pair)) return;
      sums.values[v] += row_of<Columns>(matrix.values, rows.sample(pair))[column];
    });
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
  // The pass goes back no further than this layer.
  static constexpr int lowest =
      Gradients::Layout::first + (Gradients::Layout::WithoutDeltas::has(0) && !Tail::n_columns);
  static constexpr int tail_columns = Tail::n_columns ? Shape::n_inputs : 0;
  // With so few outputs, the head loads before the forward pass and never waits. Beside
  // wide layers, Turing has no registers for that.
  static constexpr int early_columns = 16;
  static constexpr bool loads_early =
      Shape::padded_outputs == early_columns && (FUSEFIELD_ARCH >= 80 || width <= 128);
  // Hopper's cache holds one tile of wider inputs per group, so the next comes once this is read.
  static constexpr bool prefetches_late =
      has_wgmma && Encoding::reads_inputs && 4 * Encoding::n_inputs > max_prefetched_row_bytes;
  static constexpr int maxima_offset = Weights::bytes + Groups * Gradients::bytes_per_group;
  static_assert(maxima_offset + Groups * 32 == SharedBytes);

  static constexpr bool has_narrow_range = is_same<T, half>;
  static constexpr bool has_even_gain = !is_dual<Real> && !Gradients::Layout::has_slopes;
  // Merely branching around the rescaling costs a small network 8%. One that spills does not
  // notice.
  static constexpr bool has_second_loop =
      has_narrow_range && has_even_gain && Gradients::bytes_per_group > 0;
  // The exponents of a moderate gain. They leave other samples 2^5 of room either way.
  static constexpr int least_gain = -12, most_gain = 7;

  // What a group knows while it chooses scales. All its threads hold the same.
  struct Ranging {
    bool rescales = has_narrow_range;
    bool is_moderate;  // whether this tile's gain has been so far
    int of_outputs;    // the exponent of this tile's largest output delta
    int parity = 0;
  };

  // By how many bits each hidden layer has scaled the sample's tangents down.
  using TangentShifts = Vector<int, n_layers>;

  struct Args {
    Batch batch;
    WeightArgs weights;
    HeadArgs head;
    WeightGradientArgs gradients;
    DualArray<float> tail;
    int clears_verdicts;
  };

  DEVICE static void run(const Args& args) {
    const int n = args.batch.n_samples;
    Head head(args.head);
    if (Head::judges && args.clears_verdicts) args.gradients.verdicts.clear();

    const int first_tile = first_tile_of_group();
    head.prefetch(first_tile, n);
    auto first_chunk = encode_first_chunk<Encoding>(args.batch, Rows<Real>(first_tile, n));
    Weights weights(args.weights);
    Gradients gradients(args.gradients, shared_memory<char>() + Weights::bytes);
    Ranging ranging;
    float tail_magnitude = 0.f;

    const auto run_tile = [&](int tile, int next_tile, auto may_rescale) INLINED {
      if (!may_rescale.value) ranging.rescales = false;
      if (!Recorded) prefetch_inputs<Encoding, Real, true>(args.batch, next_tile);
      head.prefetch(next_tile, n);
      const Rows<Real> rows(tile, n);
      TangentShifts shifts;
      int total_shift = 0;  // of the layers passed so far
      const auto rescale_tangents = [&](Sums<width>& sums, int layer) {
        if constexpr (is_dual<Real> && has_narrow_range) {
          shifts[layer] = normalise_tangents<Activation>(sums, least_shift(layer, total_shift));
          total_shift += shifts[layer];
        }
      };
      gradients.begin_tile(tile);
      const auto early = head.template load<early_columns>(rows, 0);
      Operand<width> hidden;
      if constexpr (Recorded) {
        if constexpr (Head::needs_outputs) hidden = gradients.load_last_layer();
      } else {
        hidden = run_hidden_layers<Shape, Encoding, Activation>(
            args.batch, rows, first_chunk, weights, gradients, rescale_tangents, total_shift);
        if constexpr (prefetches_late) {
          prefetch_rows<Encoding::n_inputs, Real, true, 2048 / Groups>(args.batch.x.values,
                                                                       next_tile, n);
        }
      }

      const auto choose_first_scales = [&](const u32(&largest)[2]) {
        const int first = ranging.rescales ? n_layers : 0;
        ranging.of_outputs = choose_scales(largest, first, n_layers, 0, gradients, ranging);
        ranging.is_moderate = ranging.of_outputs > exponent_of(0);  // zeros show nothing
      };
      // The term of the input gradient that comes through `layer`, from column `first` on.
      const auto store_term = [&](int layer, int first, auto dL_dinputs, bool adds) INLINED {
        int exponent = rows.tangent_exponent(args.batch);
        for (int i = 0; is_dual<Real> && has_narrow_range && i < layer; ++i) exponent += shifts[i];
        const float tangent_scale = power_of_two(-exponent);
#pragma unroll
        for (int v = 0; v < dL_dinputs.n_values; ++v) {
          float& value = dL_dinputs.values[v];
          value *= gradients.scales.unit(v / 2);
          if (is_dual<Real> && v / 2 % 2) value *= tangent_scale;
          if (Head::judges) tail_magnitude += fabsf(value);
        }
        Tail::store(args.tail, args.batch.stride, rows, first, dL_dinputs, adds);
      };
      Sums<width> sums = through_outputs(args.batch, hidden, rows, total_shift, weights, gradients,
                                         head, early, choose_first_scales, store_term);

      Operand<width> deltas;
      // Through the first matrix's own columns, or through those of a skip connection.
      const auto to_inputs = [&](int layer, bool skips) INLINED {
        const int n_left = skips ? Shape::skips_before(layer + 1) : 0;
        for_each_chunk<tail_columns>([&](int first, auto columns) {
          Sums<decltype(columns)::value> dL_dinputs;
          backward_product(dL_dinputs, deltas, weights, layer,
                           skips * Shape::own_columns(layer) + first, [](int) {});
          store_term(layer, first, dL_dinputs, n_left < Shape::n_skips);
        });
      };
      if constexpr (lowest < n_layers) {
        through_hidden_layers(deltas, sums, weights, gradients, ranging, shifts, to_inputs);
      }
      if (has_even_gain && ranging.is_moderate) ranging.rescales = false;
      gradients.end_records();
      if constexpr (Shape::first_skips) to_inputs(0, true);
      to_inputs(0, false);
      first_chunk = encode_first_chunk<Encoding>(args.batch, Rows<Real>(next_tile, n));
      gradients.end_tile();
    };
    int left = for_each_tile<Real>(first_tile, n, [&](int tile, int next_tile) INLINED {
      run_tile(tile, next_tile, Constant<has_narrow_range>{});
      return ranging.rescales || !has_second_loop;
    });
    if constexpr (has_second_loop) {
      if (!ranging.rescales) {
        gradients.settle_exponent(0, n_layers, exponent_of(0));
        left = for_each_tile<Real>(left, n, [&](int tile, int next_tile) INLINED {
          gradients.assume_one_exponent();
          run_tile(tile, next_tile, Constant<false>{});
          return true;
        });
        gradients.assume_one_exponent();
      }
    }
    weights.finish(has_fewer_tiles<Real>(left, n));
    const float loss_magnitude = head.finish();
    if (Head::judges) args.gradients.verdicts.judge(loss_magnitude + tail_magnitude);
    const float gradient_magnitude = gradients.finish();
    if (Head::judges) args.gradients.verdicts.judge(gradient_magnitude);
  }

  // Tangents grow by 16 bits a layer at most. Those that a skip connection joins with the inputs'
  // share their scale, which must leave them no larger than a layer's own.
  DEVICE static int least_shift(int layer, int total_shift) {
    if (!Shape::n_skips) return -16;
    return greater(-16, (Shape::skips(layer + 1) ? -3 : -100) - total_shift);
  }

  // Sets the scales of the deltas of matrices `first` to `last`, from the magnitude_bits of this
  // thread's largest. Returns the exponent of the tile's largest.
  DEVICE static int choose_scales(const u32 (&largest)[2], int first, int last, int tangent_shift,
                                  Gradients& gradients, Ranging& ranging) {
    int row_exponents[2];
    u32 of_tile = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 of_row = row_max(largest[row]);
      row_exponents[row] = exponent_of(of_row);
      // Inf and NaN must neither drown the other samples nor make their tile look negligible.
      const bool is_finite = row_exponents[row] != non_finite_exponent;
      of_tile = greater(of_tile, is_finite ? of_row : magnitude_bits(1.f));
    }
    if (is_dual<Real> && row_exponents[1] != non_finite_exponent) {
      // The second row flows into the first at every activation.
      const int inflow = lesser(row_exponents[1] + tangent_shift, 127);
      row_exponents[0] = greater(row_exponents[0], inflow);
      of_tile = greater(of_tile, magnitude_bits(power_of_two(inflow)));
    }
    const int exponent = exponent_of(group_max(of_tile, ranging.parity ^= 1));
    gradients.scales.set(row_exponents, gradients.settle_exponent(first, last, exponent));
    return exponent;
  }

  // Gives new scales to `sums`, the derivative by the activations of `layer`. In dual numbers the
  // second row meets the tangents of the layer before from here on, and so takes over their scale.
  DEVICE static void rescale(Sums<width>& sums, int layer, int tangent_shift, Gradients& gradients,
                             Ranging& ranging) {
    int before[2];
    u32 largest[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      before[row] = gradients.scales.exponent(row) - row * tangent_shift;
      const float unit = power_of_two(lesser(-delta_scale_exponent(before[row]), 127));
      largest[row] = magnitude_bits(largest_in_row(sums, row) * unit);
    }
    const int gain = choose_scales(largest, layer, layer, tangent_shift, gradients, ranging) -
                     ranging.of_outputs;
    ranging.is_moderate &= least_gain <= gain && gain <= most_gain;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int shift = before[row] - gradients.scales.exponent(row);
      scale_row(sums, row, power_of_two(lesser(shift, 127)));
    }
  }

  // sums = `deltas` times the columns of matrix `layer` from `first_column` on.
  // store(column) is called meanwhile for every 16th of as many columns.
  template <int Columns, typename Store>
  DEVICE static void backward_product(Sums<Columns>& sums, Operand<width>& deltas, Weights& weights,
                                      int layer, int first_column, Store store) {
    for_each_part<Columns, Weights::part_columns>([&](auto first, auto columns) {
      constexpr int start = decltype(first)::value, n_columns = decltype(columns)::value;
      auto& part = sums.template columns_from<n_columns>(start);
      char* panel = weights.acquire(Shape::panel(layer, first_column + start, n_columns));
      store_during<Gradients, width, n_columns>(
          [&](int column) { store(start + column); },
          [&](auto meanwhile) { multiply<T, true, false>(part, deltas, {panel}, {}, meanwhile); });
      weights.release();
    });
  }

  // From the derivative by the last hidden layer to the deltas of layer `lowest`.
  template <typename ToInputs>
  DEVICE static void through_hidden_layers(Operand<width>& deltas, Sums<width>& sums,
                                           Weights& weights, Gradients& gradients, Ranging& ranging,
                                           const TangentShifts& shifts, ToInputs to_inputs) {
    auto gates = gradients.load_gates(n_layers - 1);
    const auto deactivate = [&](int layer) INLINED {
      const int shift = is_dual<Real> && has_narrow_range ? shifts[layer] : 0;
      if (ranging.rescales) rescale(sums, layer, shift, gradients, ranging);
      const float between_rows = power_of_two(
          lesser(gradients.scales.exponent(1) + shift - gradients.scales.exponent(0), 0));
#pragma unroll
      for (int i = 0; i < deltas.n_pairs; ++i)
        deltas.pairs[i] = gradients.apply_gate(sums, gates, i, between_rows);
    };
    for_each_later_layer<n_layers - lowest>([&](int step) INLINED {
      const int layer = n_layers - step;
      deactivate(layer);
      if (Shape::skips_into_middle(layer)) to_inputs(layer, true);
      constexpr bool gates_fit_beside = sizeof(gates) <= 128;
      if (gates_fit_beside) gates = gradients.load_gates(layer - 1);
      backward_product(sums, deltas, weights, layer, 0, [&](int column) {
        gradients.record_deltas(layer, column, deltas.template columns_from<16>(column));
      });
      if (!gates_fit_beside) gates = gradients.load_gates(layer - 1);
    });
    deactivate(lowest);
    gradients.record_deltas(lowest, 0, deltas);
  }

  // From the last hidden layer to the loss's scaled derivative by it.
  template <typename Loaded, typename ChooseScales, typename StoreTerm>
  DEVICE static Sums<width> through_outputs(const Batch& batch, Operand<width>& hidden,
                                            Rows<Real> rows, int tangent_shift, Weights& weights,
                                            Gradients& gradients, Head& head, const Loaded& early,
                                            ChooseScales choose_first_scales,
                                            StoreTerm store_term) {
    const int tangent_exponent = rows.tangent_exponent(batch) + tangent_shift;
    constexpr bool several_chunks = Shape::n_output_chunks > 1;
    const auto deltas_of = [&](char* panel, int first, auto columns, bool counts) {
      constexpr int n_columns = decltype(columns)::value;
      const auto loaded = [&] {
        if constexpr (loads_early) {
          return early;
        } else {
          return head.template load<n_columns>(rows, first);
        }
      }();
      Sums<n_columns> outputs;
      if constexpr (Head::needs_outputs) {
        run_last_layer<Shape, Encoding>(outputs, first, panel, hidden, batch, rows, weights,
                                        gradients, tangent_shift);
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
        weights.release();
      });
      choose_first_scales(largest);
    }
    for_each_chunk<Shape::padded_outputs>([&](int first, auto columns) {
      char* panel = weights.acquire(Shape::output_panel(first));
      const auto deltas = deltas_of(panel, first, columns, true);
      if constexpr (!several_chunks) {
        note_largest(deltas);
        choose_first_scales(largest);
      }
      Operand<decltype(columns)::value> scaled;
#pragma unroll
      for (int i = 0; i < scaled.n_pairs; ++i) {
        const float scale = gradients.scales.scale(i);
        scaled.pairs[i] = pack<T>(deltas.values[2 * i] * scale, deltas.values[2 * i + 1] * scale);
      }
      gradients.record_deltas(n_layers, first, scaled);
      const Blocked<decltype(columns)::value> rows_of_weights = {panel};
      for_each_chunk<Shape::last_skips * tail_columns>([&](int start, auto n_inputs) {
        Sums<decltype(n_inputs)::value> dL_dinputs;
        multiply<T, true, false>(dL_dinputs, scaled, rows_of_weights.from_column(width + start));
        store_term(n_layers, start, dL_dinputs, first > 0);
      });
      if constexpr (lowest < n_layers)
        multiply<T, true, several_chunks>(sums, scaled, rows_of_weights);
      weights.release();
    });
    return sums;
  }

  // Calls alternate between two places, so that one barrier each is enough.
  DEVICE static u32 group_max(u32 value, int parity) {
    const int group = group_index();
    u32* maxima = shared_memory<u32>() + maxima_offset / 4 + 8 * group + 4 * parity;
    value = warp_max(value);
    if (lane_index() == 0) maxima[warp_in_group()] = value;
    sync_threads(1 + group, group_threads);
    const Vector<u32, 4> all = load_vector<4>(maxima);
    return greater(greater(all[0], all[1]), greater(all[2], all[3]));
  }
};

}  // namespace fusefield
