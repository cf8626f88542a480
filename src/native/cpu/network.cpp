#include "network.h"

#include <tuple>

#include "fusefield/networks/activations.cuh"
#include "loops.h"
#include "names.h"

namespace fusefield::cpu {
namespace {

constexpr u32 bits_of_one = 0x3f800000;
constexpr i64 max_transposed_gradient = 1 << 14;

template <typename Fixed>
struct WithoutGain {
  static Taylor at(float x, float) { return Fixed::at(x); }
};

struct Sine {
  static Taylor at(float x, float gain) {
    const Taylor unit = SineActivation<bits_of_one>::at(gain * x);
    return {unit.value, gain * unit.slope, 0};
  }
};

struct Softplus {
  static Taylor at(float x, float gain) {
    const Taylor unit = SoftplusActivation<bits_of_one>::at(gain * x);
    return {unit.value * (1 / gain), unit.slope, 0};
  }
};

using Loops = std::pair<decltype(Activation::apply), decltype(Activation::scale_by_slopes)>;

template <typename Function>
Loops loops_of() {
  return {[](const float* sums, float* values, i64 n, float gain) {
            for_each_lane(n, [=](i64 i) { values[i] = Function::at(sums[i], gain).value; });
          },
          [](const float* sums, float* deltas, i64 n, float gain) {
            for_each_lane(n, [=](i64 i) { deltas[i] *= Function::at(sums[i], gain).slope; });
          }};
}

Matrix rows_at(const float* data, int n_rows, int width) {
  return {const_cast<float*>(data), n_rows, width, width};
}

Matrix planes_at(const float* data, int n_rows, int width) {
  return {const_cast<float*>(data), n_rows, width, block_size, false};
}

Matrix weights_in(const float* params, const Layer& layer, const Block& block) {
  float* first = const_cast<float*>(params) + block.first_param;
  return {first, layer.n_outputs, block.n_columns, layer.row_length};
}

Matrix transposed_weights_in(const float* copy, const Layer& layer, const Block& block) {
  const i64 first = layer.blocks[0].first_param, first_column = block.first_param - first;
  return rows_at(copy + first + first_column * layer.n_outputs, block.n_columns, layer.n_outputs);
}

i64 most_outputs(const Network& network) {
  int most = 0;
  for (const Layer& layer : network.layers) most = greater(most, layer.n_outputs);
  return most;
}

// A stride of zero repeats one row.
void add_rows(const float* from, int from_stride, float* to, int to_stride, int n_rows, int width) {
  vectorised([=] {
    for (i64 row = 0; row < n_rows; ++row) {
#pragma omp simd
      for (int k = 0; k < width; ++k) to[row * to_stride + k] += from[row * from_stride + k];
    }
  });
}

}  // namespace

Activation::Activation(const std::string& name, float gain)
    : gain(gain), works_in_place(name == "None" || name == "ReLU" || name == "LeakyReLU") {
  std::tie(apply, scale_by_slopes) =
      named<Loops>(name, {{"None", loops_of<WithoutGain<NoneActivation>>()},
                          {"ReLU", loops_of<WithoutGain<ReLUActivation>>()},
                          {"LeakyReLU", loops_of<WithoutGain<LeakyReLUActivation>>()},
                          {"Exponential", loops_of<WithoutGain<ExponentialActivation>>()},
                          {"Sigmoid", loops_of<WithoutGain<SigmoidActivation>>()},
                          {"Tanh", loops_of<WithoutGain<TanhActivation>>()},
                          {"Squareplus", loops_of<WithoutGain<SquareplusActivation>>()},
                          {"SiLU", loops_of<WithoutGain<SiLUActivation>>()},
                          {"GELU", loops_of<WithoutGain<GELUActivation>>()},
                          {"Softplus", loops_of<Softplus>()},
                          {"Sine", loops_of<Sine>()}});
}

i64 Network::n_activations() const {
  i64 count = 0;
  for (const Layer& layer : layers)
    count += layer.n_outputs * (2 - layer.activation.works_in_place);
  return count;
}

Buffer<float> Network::transposed_weights(const float* params, int n_threads) const {
  Buffer<float> copy(n_params);
  for_each_task(n_threads, layers.size(), [&](i64 task) {
    const Layer& layer = layers[task];
    const i64 first = layer.blocks[0].first_param;
    transpose(params + first, layer.row_length, layer.n_outputs, layer.row_length,
              copy.get() + first, layer.n_outputs);
  });
  return copy;
}

NetworkPass::NetworkPass(const Network& network, const float* params, const float* transposed,
                         bool keeps)
    : network_(network),
      params_(params),
      transposed_(transposed),
      keeps_(keeps),
      largest_layer_(most_outputs(network) * block_size),
      activations_(keeps ? network.n_activations() * block_size : 2 * largest_layer_),
      deltas_(keeps ? 2 * largest_layer_ : 0),
      transposed_gradient_(keeps ? max_transposed_gradient : 0),
      sums_(network.layers.size()),
      values_(network.layers.size()) {}

void NetworkPass::begin(const float* encoded, int n_samples, float* activations) {
  encoded_ = encoded, n_samples_ = n_samples;
  float* next = activations ? activations : activations_.get();
  for (size_t i = 0; i < sums_.size(); ++i) {
    const Layer& layer = network_.layers[i];
    const i64 size = i64(layer.n_outputs) * ceil_div(n_samples, 16) * 16;
    if (keeps_ || activations) {
      sums_[i] = next;
      values_[i] = next + (layer.activation.works_in_place ? 0 : size);
      next = values_[i] + size;
    } else {
      sums_[i] = values_[i] = next + i % 2 * largest_layer_;
    }
  }
}

void NetworkPass::add_weight_gradient(const Matrix& deltas, const Matrix& inputs,
                                      const Matrix& sums) const {
  if (inputs.is_row_major || i64(sums.rows) * sums.columns > max_transposed_gradient) {
    return multiply(deltas.transposed(), inputs, sums, true);
  }
  // From planes, MKL finds a small gradient's transpose twice as fast.
  float* terms = transposed_gradient_.get();
  multiply(inputs.transposed(), deltas, rows_at(terms, sums.columns, sums.rows), false);
  for (i64 row = 0; row < sums.rows; ++row) {
    for (int k = 0; k < sums.columns; ++k)
      sums.data[row * sums.stride + k] += terms[k * sums.rows + row];
  }
}

Matrix NetworkPass::input_of(size_t layer, const Block& block) const {
  return block.reads_encoding ? planes_at(encoded_, n_samples_, block.n_columns)
                              : rows_at(values_[layer - 1], n_samples_, block.n_columns);
}

const float* NetworkPass::forward() {
  const int n_samples = n_samples_;
  for (size_t i = 0; i < network_.layers.size(); ++i) {
    const Layer& layer = network_.layers[i];
    const int width = layer.n_outputs;
    for (const Block& block : layer.blocks) {
      const Matrix weights = transposed_ ? transposed_weights_in(transposed_, layer, block)
                                         : weights_in(params_, layer, block).transposed();
      const bool accumulates = &block != layer.blocks.data();
      multiply(input_of(i, block), weights, rows_at(sums_[i], n_samples, width), accumulates);
    }
    if (layer.first_bias >= 0) {
      add_rows(params_ + layer.first_bias, 0, sums_[i], width, n_samples, width);
    }
    layer.activation.apply(sums_[i], values_[i], n_samples * width, layer.activation.gain);
  }
  return values_.back();
}

void NetworkPass::backward(float* dL_dparams, float* dL_dencoded) {
  float *current = deltas_.get(), *earlier = current + largest_layer_;
  bool has_reached_encoding = false;
  for (size_t i = network_.layers.size(); i--; std::swap(current, earlier)) {
    const Layer& layer = network_.layers[i];
    const int width = layer.n_outputs;
    layer.activation.scale_by_slopes(sums_[i], current, n_samples_ * width, layer.activation.gain);
    if (dL_dparams && layer.first_bias >= 0) {
      add_rows(current, width, dL_dparams + layer.first_bias, 0, n_samples_, width);
    }
    const Matrix deltas = rows_at(current, n_samples_, width);
    for (const Block& block : layer.blocks) {
      if (dL_dparams) {
        add_weight_gradient(deltas, input_of(i, block), weights_in(dL_dparams, layer, block));
      }
      const Matrix weights = weights_in(params_, layer, block);
      if (!block.reads_encoding) {
        multiply(deltas, weights, rows_at(earlier, n_samples_, block.n_columns), false);
      } else if (dL_dencoded) {
        multiply(deltas, weights, planes_at(dL_dencoded, n_samples_, block.n_columns),
                 std::exchange(has_reached_encoding, true));
      }
    }
  }
}

}  // namespace fusefield::cpu
