// The cells that a block of samples falls in on one level: their corners' entries and weights.
#pragma once

#include <string>
#include <vector>

#include "buffer.h"
#include "fusefield/grids/cells.cuh"

namespace fusefield::cpu {

constexpr int max_grid_dims = 7;

// As in specs/grid.py, but `first_param` counts among all the model's parameters.
struct Level {
  std::vector<float> scales;
  std::vector<u32> strides;  // of an index that is not hashed
  u32 n_entries;
  bool hashed;
  i64 first_param;
  int first_feature;
  float fade;  // the factor on its features

  bool is_active() const { return fade > 0; }
};

// The grid sees (x[input] - low) * factor.
struct Axis {
  int input;
  float low, factor;
};

enum class Hash { CoherentPrime, Prime, ReversedPrime, BaseConvert, Rng };

struct Grid {
  std::vector<Axis> axes;
  std::vector<Level> levels;
  int n_features;
  Interpolation interpolation;
  Hash hash;
  bool aligns_corners, is_fixed_point, is_stochastic;
};

// Digit d of a corner's number is its step from the cell's lower vertex along axis d. What the
// methods return is valid until their next call.
class Cells {
 public:
  // `positions` has a plane for each axis.
  Cells(const Grid& grid, const Level& level, const float* positions, int n_samples);

  // Leaves one corner per sample, drawn by its weight. The first sample has number `first_sample`.
  void draw_corners(u32 seed, u32 first_sample);

  int n_corners() const { return 1 << step_bits_ * n_dims_; }
  u32* entries(int corner);
  const float* weights(int corner);

  // The derivatives of `weights` by the position on one axis.
  const float* slopes(int corner, int axis);

 private:
  int step(int corner, int axis) const {
    return corner >> step_bits_ * axis & ((1 << step_bits_) - 1);
  }
  const float* product(int corner, int axis, const float* replacement);

  alignas(64) u32 vertices_[max_grid_dims][4][block_size];
  float side_weights_[max_grid_dims][4][block_size];
  float fractions_[max_grid_dims][block_size], rates_[max_grid_dims][block_size];
  u32 entries_[block_size];
  float weights_[block_size];
  const Grid& grid_;
  const Level& level_;
  const int n_samples_, n_dims_;
  int step_bits_;
};

}  // namespace fusefield::cpu
