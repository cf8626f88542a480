// Where a backward pass starts: at a gradient that the caller supplies, or at a loss.
//
// A head first loads what it needs for a chunk of outputs, so that the loads overlap a product.
// `to_deltas` then turns that chunk's values before activation into the loss's derivative by them.
#pragma once

#include "fusefield/losses.cuh"
#include "fusefield/networks/forward.cuh"

namespace fusefield {

struct HeadArgs {
  const void* rows;        // upstream gradients, or targets
  const void* other_rows;  // their tangents or their factor, or the targets' densities; may be null
  void* results;           // outputs or their tangents, or a partial loss per warp
  i64 n_batch_samples;     // of the whole batch, of which this launch may be a chunk
};

template <typename Row, int Outputs, typename Real>
class Head {
 public:
  DEVICE explicit Head(const HeadArgs& args) : args_(args) {}

  DEVICE void prefetch(int tile, int n_samples) const {
    prefetch_rows<Outputs, Real, true>(static_cast<const Row*>(args_.rows), tile, n_samples);
  }

  template <int Columns>
  DEVICE Vector<Row, Columns / 2> load(Rows<Real> rows, int first_column) const {
    Vector<Row, Columns / 2> loaded = {};
    for_each_value<Columns, Outputs>(first_column, [&](int pair, int column, int v) {
      const bool is_tangent = is_dual<Real> && pair % 2;
      const auto* matrix = static_cast<const Row*>(is_tangent ? args_.other_rows : args_.rows);
      if (!is_tangent || matrix) loaded[v] = row_of<Outputs>(matrix, rows.sample(pair))[column];
    });
    return loaded;
  }

 protected:
  const HeadArgs& args_;
};

// With `Stores` it also writes the outputs, or in dual numbers their float32 tangents.
template <typename Upstream, bool Stores, int Outputs, typename Activation, typename Real>
struct UpstreamHead : Head<Upstream, Outputs, Real> {
  static constexpr bool is_linear = is_same<Activation, NoneActivation>;
  static constexpr bool needs_outputs = Stores || !is_linear, judges = false;
  using Head<Upstream, Outputs, Real>::Head;

  template <int Columns, typename Loaded>
  DEVICE Sums<Columns> to_deltas(const Sums<Columns>& outputs, const Loaded& upstream,
                                 Rows<Real> rows, int tangent_exponent, int first_column,
                                 bool counts) {
    const float unit = power_of_two(tangent_exponent);
    Sums<Columns> deltas = {};
    for_each_value<Columns, Outputs>(first_column, [&](int pair, int column, int v) {
      if (!rows.exists(pair) || (is_dual<Real> && pair % 2)) return;
      const Real sum = needs_outputs ? number_at<Real>(outputs, v) : 0.f;
      const Taylor activation = Activation::at(value_of(sum));
      const i64 place = i64(rows.sample(pair)) * Outputs + column;
      if constexpr (is_dual<Real>) {
        const Dual given = {to_float(upstream[v]) * unit, to_float(upstream[v | 2])};
        const Dual delta = is_linear ? given : given * differentiate(activation, sum);
        deltas.values[v] = delta.tangent, deltas.values[v | 2] = delta.value;
        if (Stores && counts) {
          static_cast<float*>(this->args_.results)[place] =
              evaluate(activation, sum).tangent * unit;
        }
      } else {
        deltas.values[v] = to_float(upstream[v]) * activation.slope;
        if (Stores && counts) {
          static_cast<Upstream*>(this->args_.results)[place] =
              from_float<Upstream>(activation.value);
        }
      }
    });
    return deltas;
  }

  DEVICE float finish() const { return 0.f; }
};

// Upstream gradients times one factor, for a pass that applies Adam. A factor of NaN skips the
// step.
template <typename Upstream, int Outputs, typename Activation>
class ScaledHead : public UpstreamHead<Upstream, false, Outputs, Activation, float> {
  using Unscaled = UpstreamHead<Upstream, false, Outputs, Activation, float>;

 public:
  static constexpr bool judges = true;

  DEVICE explicit ScaledHead(const HeadArgs& args)
      : Unscaled(args), factor_(*static_cast<const float*>(args.other_rows)) {}

  template <int Columns, typename Loaded>
  DEVICE Sums<Columns> to_deltas(const Sums<Columns>& outputs, const Loaded& upstream,
                                 Rows<float> rows, int, int first_column, bool) {
    Sums<Columns> deltas = Unscaled::to_deltas(outputs, upstream, rows, 0, first_column, false);
    for_each_value<Columns, Outputs>(first_column,
                                     [&](int, int, int v) { deltas.values[v] *= factor_; });
    return deltas;
  }

  DEVICE float finish() const { return factor_; }

 private:
  const float factor_;
};

template <typename Loss, int Outputs, typename Activation>
class LossHead : public Head<float, Outputs, float> {
 public:
  static constexpr bool needs_outputs = true, judges = true;

  DEVICE explicit LossHead(const HeadArgs& args)
      : Head<float, Outputs, float>(args),
        mean_factor_(1.f / (float(args.n_batch_samples) * Outputs)) {}

  // Chunks come in order. A tile may pass twice, and then `counts` is set only once.
  template <int Columns, typename Loaded>
  DEVICE Sums<Columns> to_deltas(const Sums<Columns>& outputs, const Loaded& targets,
                                 Rows<float> rows, int, int first_column, bool counts) {
    if (Loss::uses_luminance && first_column == 0) find_luminances(outputs);
    const float* pdf = static_cast<const float*>(this->args_.other_rows);
    Sums<Columns> deltas = {};
    const auto add_terms = [&](auto density_at) {
      for_each_value<Columns, Outputs>(first_column, [&](int pair, int column, int v) {
        const Taylor prediction = Activation::at(outputs.values[v]);
        const LossTerm term = Loss::evaluate(prediction.value, targets[v], density_at(pair, column),
                                             luminances_[pair % 2]);
        deltas.values[v] =
            rows.exists(pair) ? term.gradient * mean_factor_ * prediction.slope : 0.f;
        loss_ += counts && rows.exists(pair) ? term.value : 0.f;
      });
    };
    // Divisions by 1 would lengthen the one stretch in which a group keeps no tensor core busy.
    if (!pdf) {
      add_terms([](int, int) { return 1.f; });
    } else {
      add_terms(
          [&](int pair, int column) { return row_of<Outputs>(pdf, rows.sample(pair))[column]; });
    }
    return deltas;
  }

  // Writes a partial loss per warp, and returns its magnitude.
  DEVICE float finish() const {
    const float sum = warp_sum(loss_) * mean_factor_;
    if (lane_index() == 0)
      static_cast<float*>(this->args_.results)[global_thread_index() / 32] = sum;
    return fabsf(sum);
  }

 private:
  template <int Columns>
  DEVICE void find_luminances(const Sums<Columns>& outputs) {
    luminances_[0] = luminances_[1] = 0.f;
    for_each_value<8, lesser(Outputs, 6)>(0, [&](int pair, int column, int v) {
      const float weight = luminance_weight(column, Outputs);
      luminances_[pair] += weight * Activation::at(outputs.values[v]).value;
    });
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      luminances_[k % 2] += __shfl_xor_sync(all_lanes, luminances_[k % 2], 1 + k / 2);
    }
  }

  const float mean_factor_;
  float loss_ = 0.f;
  float luminances_[2] = {};
};

}  // namespace fusefield
