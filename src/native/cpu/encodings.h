// An encoding's tree, evaluated on planes. The features of its grids are given.
#pragma once

#include <memory>
#include <vector>

#include "buffer.h"

namespace fusefield::cpu {

// Up to a block of samples. All pointers are to planes.
struct Tile {
  int n_samples;
  const float* x;
  const float* features;
  float* dL_dx;         // added to; null if it is not wanted
  float* dL_dfeatures;  // may be `features`
};

class Encoding {
 public:
  explicit Encoding(int width) : width(width) {}
  virtual ~Encoding() = default;
  virtual void forward(const Tile& tile, float* values) const = 0;
  virtual void backward(const Tile& tile, const float* upstream) const = 0;

  const int width;
};

using Node = std::shared_ptr<Encoding>;
using Inputs = std::vector<int>;

Node constant(int width, float value);
Node grid_features(int first_feature, int width);
Node concatenation(std::vector<Node> children);
Node sum(std::vector<Node> children);
Node product(std::vector<Node> children);

Node identity(Inputs inputs, float scale, float offset);
Node frequency(Inputs inputs, int n_frequencies);
Node fourier(Inputs inputs, std::vector<std::vector<float>> frequencies);
Node triangle_wave(Inputs inputs, int n_frequencies);
Node one_blob(Inputs inputs, int n_bins, int edge_period);
Node spherical_harmonics(Inputs inputs, int degree);

}  // namespace fusefield::cpu
