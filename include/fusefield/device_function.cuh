// A whole model for one sample in one thread, so that other kernels can call it from anywhere.
//
// All is in float32. A warp's threads read the same weight at the same time, which costs one
// access.
#pragma once

#include "fusefield/encodings/elementwise.cuh"
#include "fusefield/encodings/fourier.cuh"
#include "fusefield/encodings/spherical_harmonics.cuh"
#include "fusefield/grids/spline_grid.cuh"
#include "fusefield/networks/activations.cuh"

namespace fusefield {

// Longer arrays would not stay in registers, so loops over them are left as loops.
constexpr int max_unrolled = 128;

template <typename Encoding>
class ThreadEncoding {
 public:
  DEVICE explicit ThreadEncoding(const float* inputs) {
#pragma unroll
    for (int i = 0; i < Encoding::n_inputs; ++i) x_[i] = inputs[i];
  }

  template <typename Grid>
  DEVICE void look_up(const float* params, const Level& level) {
    const auto cell = Grid::locate(level, Grid::position(x_.values, 0));
    const auto fetch = [&](u32 entry) { return Grid::load_entry(params, level, entry); };
#pragma unroll
    for (int side = 0; side < Grid::Reads::n_sides; ++side) {
      const auto part = Grid::template interpolate_side<0>(level, cell, side, fetch)[0];
#pragma unroll
      for (int f = 0; f < Grid::n_features; ++f) features_[level.first_feature + f] += part[f];
    }
  }

  template <typename Grid>
  DEVICE void blend(const float* params, const SplineLevel& level) {
    const auto rows = Grid::template blend<float, Grid::n_features, false>(
        params, level, level.planned_fade, Grid::position(x_.values, 0), 0);
#pragma unroll
    for (int f = 0; f < Grid::n_features; ++f) features_[level.first_feature + f] = rows[0][f];
  }

  DEVICE void write(float* columns) const {
    const Sample<float, float> sample = {x_.values, nullptr, features_, nullptr, nullptr, 1, 0};
#pragma unroll(Encoding::width <= max_unrolled ? max_unrolled : 1)
    for (int column = 0; column < Encoding::width; ++column) {
      columns[column] =
          Encoding::Tree::value(sample, Encoding::width <= max_unrolled ? column : opaque(column));
    }
  }

 private:
  Vector<float, Encoding::n_inputs> x_;
  float features_[Encoding::n_features + 1] = {};
};

// The matrix has `N` columns for `inputs`, then `NSkipped` for `encoded`. `Width` weights, a
// divisor of both, are read at once. `biases` may be null, and `outputs` may be `inputs`.
template <typename Activation, int NOutputs, int N, int NSkipped, int Width>
DEVICE void thread_layer(const float* matrix, const float* biases, const float* inputs,
                         const float* encoded, float* outputs) {
  constexpr int n_columns = N + NSkipped, unrolled = n_columns <= max_unrolled ? max_unrolled : 1;
  float operand[n_columns + 1];
#pragma unroll unrolled
  for (int k = 0; k < n_columns; ++k) operand[k] = k < N ? inputs[k] : encoded[k - N];
#pragma unroll 2
  for (int row = 0; row < NOutputs; ++row) {
    float sums[Width] = {biases ? biases[row] : 0.f};
#pragma unroll unrolled
    for (int k = 0; k < n_columns; k += Width) {
      const auto weights = load_vector<Width>(matrix + i64(row) * n_columns + k);
#pragma unroll
      for (int j = 0; j < Width; ++j) sums[j] = fmaf(weights[j], operand[k + j], sums[j]);
    }
#pragma unroll
    for (int j = 1; j < Width; ++j) sums[0] += sums[j];
    outputs[row] = Activation::at(sums[0]).value;
  }
}

}  // namespace fusefield
