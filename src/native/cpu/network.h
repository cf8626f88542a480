// A multilayer perceptron, a tile of samples at a time, so that its activations stay in the cache.
#pragma once

#include <string>
#include <vector>

#include "borrowed.h"
#include "buffer.h"

namespace fusefield::cpu {

struct Activation {
  Activation(const std::string& name, float gain);

  void (*apply)(const float* sums, float* values, i64 n, float gain);
  void (*scale_by_slopes)(const float* sums, float* deltas, i64 n, float gain);
  float gain;
  bool works_in_place;  // the slope at a value is that at its sum
};

// A run of a matrix's columns, and what they multiply.
struct Block {
  i64 first_param;
  int n_columns;
  bool reads_encoding;  // or else the layer before
};

struct Layer {
  int n_outputs;  // without padding
  int row_length;
  std::vector<Block> blocks;
  i64 first_bias;  // negative without biases
  Activation activation;
};

struct Network {
  std::vector<Layer> layers;
  i64 n_params;

  // How many numbers a sample's forward pass leaves for its backward pass.
  i64 n_activations() const;

  // A copy with each matrix transposed, which BLAS takes faster.
  Buffer<float> transposed_weights(const float* params, int n_threads) const;
};

// One thread's activations.
class NetworkPass {
 public:
  // `transposed` may be null. Without `keeps`, there can be no backward pass.
  NetworkPass(const Network& network, const float* params, const float* transposed, bool keeps);

  // Turns to a tile's planes. Its activations are at `activations`, unless that is null.
  void begin(const float* encoded, int n_samples, float* activations);

  // Returns rows.
  const float* forward();

  // The rows for the outputs' gradient, which `backward` uses up.
  float* upstream() const { return deltas_.get(); }

  // Adds to `dL_dparams` and sets the planes `dL_dencoded`, each unless it is null.
  void backward(float* dL_dparams, float* dL_dencoded);

 private:
  void add_weight_gradient(const Matrix& deltas, const Matrix& inputs, const Matrix& sums) const;
  Matrix input_of(size_t layer, const Block& block) const;

  const Network& network_;
  const float *params_, *transposed_, *encoded_ = nullptr;
  int n_samples_ = 0;
  const bool keeps_;
  const i64 largest_layer_;
  const Buffer<float> activations_, deltas_, transposed_gradient_;
  std::vector<float*> sums_, values_;
};

}  // namespace fusefield::cpu
