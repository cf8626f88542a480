#include "model.h"

#include <algorithm>
#include <cfloat>
#include <numeric>

#include "loops.h"

namespace fusefield::cpu {
namespace {

// A strand is a run of tiles with a gradient of the network's parameters to itself.
constexpr i64 max_strands = 32, min_strands = 2, params_of_all_strands = 1 << 27;
constexpr i64 min_samples_to_transpose_weights = 2048;

i64 size_of_planes(i64 n_samples, int n_planes) {
  return ceil_div<i64>(n_samples, block_size) * block_size * n_planes;
}

// Ordered like the magnitudes, with Inf and NaN above all others.
u32 largest_magnitude_bits(const float* values, i64 n) {
  u32 result;
  vectorised([=, &result] {
    u32 largest = 0;
    for (i64 i = 0; i < n; ++i) largest = greater(largest, __float_as_uint(values[i]) & ~0u >> 1);
    result = largest;
  });
  return result;
}

// What goes into and comes out of the tiles. Either `outputs`, `upstream` or `targets` is given.
struct Wanted {
  float* outputs = nullptr;
  const float* upstream = nullptr;
  const Targets* targets = nullptr;
  float *dL_dx = nullptr, *dL_dfeatures = nullptr, *dL_dnetwork = nullptr;
  bool accumulates = false;
};

struct Totals {
  double loss = 0;
  u32 largest_feature_gradient = 0;
};

// One thread's way through tiles: the encoding's tree, the network, the loss, and back.
class TileWorker {
 public:
  TileWorker(const Model& model, const Batch& batch, Kept kept, const Wanted& wanted,
             const float* transposed_weights)
      : model_(model),
        batch_(batch),
        kept_(kept),
        wanted_(wanted),
        x_(model.n_inputs * block_size),
        dL_dx_(model.n_inputs * block_size),
        encoded_(model.encoding->width * block_size),
        dL_dencoded_(model.encoding->width * block_size),
        rows_(model.network ? 0 : 2 * model.n_outputs * block_size) {
    if (model.network) {
      network_.emplace(*model.network, batch.params, transposed_weights, !wanted.outputs);
    }
  }

  void run(i64 first, int n, float* dL_dnetwork, Totals& totals) {
    const int n_inputs = model_.n_inputs, width = model_.n_outputs;
    const i64 planes = offset_in_planes(first, model_.n_planes), rows = first * width;
    const Tile tile{n, x_.get(), kept_.features + planes, wanted_.dL_dx ? dL_dx_.get() : nullptr,
                    wanted_.dL_dfeatures + (wanted_.dL_dfeatures ? planes : 0)};
    transpose(batch_.x + first * n_inputs, n_inputs, n, n_inputs, x_.get(), block_size);
    if (network_) {
      const i64 offset = kept_.activations ? first * model_.network->n_activations() : 0;
      network_->begin(encoded_.get(), n, kept_.activations + offset);
    }
    if (wanted_.outputs) {
      std::copy_n(forward(tile), n * width, wanted_.outputs + rows);
      return;
    }
    float* upstream = network_ ? network_->upstream() : rows_.get() + width * block_size;
    if (const Targets* targets = wanted_.targets) {
      const float* pdf = targets->pdf ? targets->pdf + rows : nullptr;
      const float weight = 1 / (double(targets->n_batch_samples) * width);
      totals.loss +=
          targets->loss({forward(tile), targets->values + rows, pdf, n, width, weight}, upstream);
    } else {
      if (network_) model_.encoding->forward(tile, encoded_.get());
      if (network_ && !kept_.activations) network_->forward();
      std::copy_n(wanted_.upstream + rows, n * width, upstream);
    }
    backward(tile, upstream, dL_dnetwork);
    if (tile.dL_dx) {
      transpose(tile.dL_dx, block_size, n_inputs, n, wanted_.dL_dx + first * n_inputs, n_inputs);
    }
    if (wanted_.targets) measure(tile, totals.largest_feature_gradient);
  }

 private:
  const float* forward(const Tile& tile) {
    model_.encoding->forward(tile, encoded_.get());
    if (network_) return network_->forward();
    const int width = model_.n_outputs;
    transpose(encoded_.get(), block_size, width, tile.n_samples, rows_.get(), width);
    return rows_.get();
  }

  void backward(const Tile& tile, const float* upstream, float* dL_dnetwork) {
    const bool reaches_encoding = tile.dL_dx || !model_.grids.empty();
    const int width = model_.n_outputs;
    if (network_) {
      network_->backward(dL_dnetwork, reaches_encoding ? dL_dencoded_.get() : nullptr);
    } else {
      transpose(upstream, width, tile.n_samples, width, dL_dencoded_.get(), block_size);
    }
    if (tile.dL_dx) std::fill_n(tile.dL_dx, model_.n_inputs * block_size, 0.f);
    if (reaches_encoding) model_.encoding->backward(tile, dL_dencoded_.get());
  }

  void measure(const Tile& tile, u32& largest) const {
    for (const Grid& grid : model_.grids) {
      for (const Level& level : grid.levels) {
        for (int f = 0; level.is_active() && f < grid.n_features; ++f) {
          const float* plane = tile.dL_dfeatures + (level.first_feature + f) * block_size;
          largest = greater(largest, largest_magnitude_bits(plane, tile.n_samples));
        }
      }
    }
  }

  const Model& model_;
  const Batch& batch_;
  const Kept kept_;
  const Wanted& wanted_;
  const Buffer<float> x_, dL_dx_, encoded_, dL_dencoded_, rows_;
  std::optional<NetworkPass> network_;
};

void add_strands(const float* strands, i64 n_strands, i64 stride, i64 n_params,
                 const Wanted& wanted, int n_threads) {
  constexpr i64 piece = 2048;
  for_each_task(n_threads, ceil_div(n_params, piece), [&](i64 task) {
    const i64 first = task * piece, count = lesser(piece, n_params - first);
    float* sums = wanted.dL_dnetwork + first;
    if (!wanted.accumulates) std::fill_n(sums, count, 0.f);
    for (i64 strand = 0; strand < n_strands; ++strand) {
      const float* terms = strands + strand * stride + first;
      for_each_lane(count, [=](i64 i) { sums[i] += terms[i]; });
    }
  });
}

Totals run_tiles(const Model& model, const Batch& batch, Kept kept, const Wanted& wanted) {
  const i64 n = batch.n_samples, n_params = model.network ? model.network->n_params : 0;
  // A few samples of a large network are still worth several threads.
  int tile_size = block_size;
  while (n_params > 1 << 16 && tile_size > 64 && n < 8 * tile_size) tile_size /= 2;
  const i64 n_tiles = ceil_div<i64>(n, tile_size);
  const i64 stride = wanted.dL_dnetwork ? ceil_div<i64>(n_params, 16) * 16 : 0;
  const i64 affordable = std::clamp(params_of_all_strands / (stride + 1), min_strands, max_strands);
  const i64 worthwhile = std::clamp(n_tiles / 2, lesser<i64>(n_tiles, 8), n_tiles);
  const i64 n_strands = stride ? lesser(worthwhile, affordable) : n_tiles;

  const Buffer<float> gradients(n_strands * stride);
  std::optional<Buffer<float>> transposed;
  if (model.network && n >= min_samples_to_transpose_weights) {
    transposed = model.network->transposed_weights(batch.params, batch.n_threads);
  }
  std::vector<Totals> totals(n_strands);
  in_parallel(batch.n_threads, n_strands, [&](Tasks& tasks) {
    TileWorker worker(model, batch, kept, wanted, transposed ? transposed->get() : nullptr);
    for (i64 strand; tasks.take(strand);) {
      float* gradient = gradients.get() + strand * stride;
      std::fill_n(gradient, stride, 0.f);
      const i64 end = lesser(n, n_tiles * (strand + 1) / n_strands * tile_size);
      for (i64 first = n_tiles * strand / n_strands * tile_size; first < end; first += tile_size) {
        const int count = lesser<i64>(tile_size, end - first);
        worker.run(first, count, stride ? gradient : nullptr, totals[strand]);
      }
    }
  });
  if (stride) add_strands(gradients.get(), n_strands, stride, n_params, wanted, batch.n_threads);
  return std::accumulate(totals.begin(), totals.end(), Totals{}, [](Totals a, Totals b) {
    return Totals{a.loss + b.loss, greater(a.largest_feature_gradient, b.largest_feature_gradient)};
  });
}

GradientSink sink_into(float* dL_dparams, bool accumulates) {
  return [=](i64 first, i64 count, const float* gradient) {
    float* sums = dL_dparams + first;
    if (accumulates) return for_each_lane(count, [=](i64 i) { sums[i] += gradient[i]; });
    std::copy_n(gradient, count, sums);
  };
}

// A training step up to the gradients of the network's parameters and the grids' features.
struct FirstHalf {
  const GridPasses grids;
  const Buffer<float> dL_dfeatures;
  Totals totals;

  FirstHalf(const Model& model, const Batch& batch, const Targets& targets, float* dL_dnetwork)
      : grids(model.grids, model.n_inputs, model.n_planes, batch),
        dL_dfeatures(size_of_planes(batch.n_samples, model.n_planes)) {
    // A tile's gradients replace its features, which halves what the cache has to hold.
    float* features = dL_dfeatures.get();
    grids.gather(features);
    Wanted wanted;
    wanted.targets = &targets, wanted.accumulates = batch.first_sample > 0;
    wanted.dL_dfeatures = dL_dfeatures.get(), wanted.dL_dnetwork = dL_dnetwork;
    totals = run_tiles(model, batch, {features, nullptr}, wanted);
  }
};

}  // namespace

void Model::forward(const Batch& batch, Kept kept, float* outputs) const {
  const Buffer<float> scratch(kept.features ? 0 : size_of_planes(batch.n_samples, n_planes));
  if (!kept.features) kept.features = scratch.get();
  GridPasses(grids, n_inputs, n_planes, batch).gather(kept.features);
  run_tiles(*this, batch, kept, Wanted{outputs});
}

void Model::backward(const Batch& batch, Kept kept, const float* upstream, float* dL_dx,
                     float* dL_dparams) const {
  const Buffer<float> dL_dfeatures(size_of_planes(batch.n_samples, n_planes));
  Wanted wanted;
  wanted.upstream = upstream, wanted.accumulates = batch.first_sample > 0;
  wanted.dL_dx = dL_dx, wanted.dL_dfeatures = dL_dfeatures.get(), wanted.dL_dnetwork = dL_dparams;
  run_tiles(*this, batch, kept, wanted);
  const GridPasses passes(grids, n_inputs, n_planes, batch);
  if (dL_dx) passes.add_input_gradient(dL_dfeatures.get(), dL_dx);
  if (dL_dparams) passes.scatter(dL_dfeatures.get(), sink_into(dL_dparams, wanted.accumulates));
}

double Model::find_gradient(const Batch& batch, const Targets& targets, float* dL_dparams) const {
  const FirstHalf half(*this, batch, targets, dL_dparams);
  half.grids.scatter(half.dL_dfeatures.get(), sink_into(dL_dparams, batch.first_sample > 0));
  return half.totals.loss;
}

std::pair<double, bool> Model::train(const Batch& batch, const Targets& targets,
                                     const AdamStep& adam) const {
  const i64 n_params = network ? network->n_params : 0;
  const Buffer<float> dL_dnetwork(n_params);
  const FirstHalf half(*this, batch, targets, dL_dnetwork.get());
  // A sample's weights on a level add up to 1, or else they have made the loss NaN.
  const double table_bound =
      double(__uint_as_float(half.totals.largest_feature_gradient)) * batch.n_samples;
  const bool is_finite =
      fabs(half.totals.loss) <= FLT_MAX && table_bound <= FLT_MAX / 2 &&
      largest_magnitude_bits(dL_dnetwork.get(), n_params) <= __float_as_uint(FLT_MAX);
  if (is_finite) {
    half.grids.scatter(half.dL_dfeatures.get(), [&](i64 first, i64 count, const float* gradient) {
      adam.update(first, count, gradient);
    });
    adam.update_leading(n_params, dL_dnetwork.get(), batch.n_threads);
    adam.count_step();
  }
  return {half.totals.loss, is_finite};
}

}  // namespace fusefield::cpu
