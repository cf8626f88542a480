// Where a backward pass starts: at a gradient that the caller supplies, or at a loss.
//
// A head first loads what it needs for a chunk of outputs, so that the loads overlap a product.
// `to_deltas` then turns that chunk's values before activation into the loss's derivative by them.
#pragma once

#include "fusefield/losses.cuh"
#include "fusefield/networks/forward.cuh"

namespace fusefield {

struct HeadArgs {
  const void* rows;  // upstream gradients, or targets
  const float* pdf;  // may be null
  float* partial_losses;
  i64 n_batch_samples;  // of the whole batch, of which this launch may be a chunk
};

template <typename Row, int Outputs>
class Head {
 public:
  DEVICE explicit Head(const HeadArgs& args) : args_(args) {}

  DEVICE void prefetch(int tile, int n_samples) const {
    prefetch_rows<Outputs>(static_cast<const Row*>(args_.rows), tile, n_samples);
  }

  template <int Columns>
  DEVICE Vector<Row, Columns / 2> load(Rows rows, int first_column) const {
    Vector<Row, Columns / 2> loaded = {};
    for_each_value<Columns, Outputs>(first_column, [&](int pair, int column, int v) {
      loaded[v] = row_of<Outputs>(static_cast<const Row*>(args_.rows), rows.sample(pair))[column];
    });
    return loaded;
  }

 protected:
  const HeadArgs& args_;
};

template <typename Upstream, int Outputs, typename Activation>
struct UpstreamHead : Head<Upstream, Outputs> {
  static constexpr bool needs_outputs = !is_same<Activation, NoneActivation>;
  using Head<Upstream, Outputs>::Head;

  template <int Columns, typename Loaded>
  DEVICE Sums<Columns> to_deltas(const Sums<Columns>& outputs, const Loaded& upstream, Rows rows,
                                 int first_column, bool) {
    Sums<Columns> deltas = {};
    for_each_value<Columns, Outputs>(first_column, [&](int pair, int, int v) {
      const float slope = needs_outputs ? Activation::at(outputs.values[v]).slope : 1.f;
      deltas.values[v] = rows.exists(pair) ? to_float(upstream[v]) * slope : 0.f;
    });
    return deltas;
  }

  DEVICE void finish() const {}
};

template <typename Loss, int Outputs, typename Activation>
class LossHead : public Head<float, Outputs> {
 public:
  static constexpr bool needs_outputs = true;

  DEVICE explicit LossHead(const HeadArgs& args)
      : Head<float, Outputs>(args), mean_factor_(1.f / (float(args.n_batch_samples) * Outputs)) {}

  // Chunks come in order. A tile may pass twice, and then `counts` is set only once.
  template <int Columns, typename Loaded>
  DEVICE Sums<Columns> to_deltas(const Sums<Columns>& outputs, const Loaded& targets, Rows rows,
                                 int first_column, bool counts) {
    if (Loss::uses_luminance && first_column == 0) find_luminances(outputs);
    const float* pdf = this->args_.pdf;
    Sums<Columns> deltas = {};
    for_each_value<Columns, Outputs>(first_column, [&](int pair, int column, int v) {
      const Taylor prediction = Activation::at(outputs.values[v]);
      const float density = pdf ? row_of<Outputs>(pdf, rows.sample(pair))[column] : 1.f;
      const LossTerm term =
          Loss::evaluate(prediction.value, targets[v], density, luminances_[pair % 2]);
      deltas.values[v] = rows.exists(pair) ? term.gradient * mean_factor_ * prediction.slope : 0.f;
      loss_ += counts && rows.exists(pair) ? term.value : 0.f;
    });
    return deltas;
  }

  // Writes a partial loss per warp.
  DEVICE void finish() const {
    const float sum = warp_sum(loss_) * mean_factor_;
    if (lane_index() == 0) this->args_.partial_losses[global_thread_index() / 32] = sum;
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
