#include "cells.h"

#include <algorithm>
#include <array>

#include "fusefield/grids/hashes.cuh"
#include "loops.h"

namespace fusefield::cpu {
namespace {

template <typename T>
using PerAxis = std::array<const T*, max_grid_dims>;

// Calls body(Constant<n_dims>).
template <typename Body>
void with_known_dims(int n_dims, Body body) {
  static_for<max_grid_dims + 1, 1>([&](auto dims) {
    if (dims.value == n_dims) body(dims);
  });
}

// Calls body(Constant<the interpolation's number>).
template <typename Body>
void with_known_interpolation(Interpolation interpolation, Body body) {
  static_for<4>([&](auto mode) {
    if (Interpolation(mode.value) == interpolation) body(mode);
  });
}

template <int D>
Vector<u32, D> vertex_of(const PerAxis<u32>& coordinates, int i) {
  Vector<u32, D> vertex;
  for (int d = 0; d < D; ++d) vertex[d] = coordinates[d][i];
  return vertex;
}

template <typename SpatialHash, int D>
void hash_vertices(PerAxis<u32> coordinates, int n, u32 mask, u32* entries) {
  for_each_lane(n,
                [=](int i) { entries[i] = SpatialHash::of(vertex_of<D>(coordinates, i)) & mask; });
}

template <int D>
auto hash_function(Hash hash) {
  constexpr u32 p[] = {1958374283, 2654435761, 805459861, 3674653429,
                       2097192037, 1434869437, 2165219737};
  switch (hash) {
    case Hash::CoherentPrime:
      return hash_vertices<XorHash<1, p[1], p[2], p[3], p[4], p[5], p[6]>, D>;
    case Hash::Prime:
      return hash_vertices<XorHash<p[0], p[1], p[2], p[3], p[4], p[5], p[6]>, D>;
    case Hash::ReversedPrime:
      return hash_vertices<XorHash<p[6], p[5], p[4], p[3], p[2], p[1], p[0]>, D>;
    case Hash::BaseConvert:
      return hash_vertices<BaseConvertHash<2531011>, D>;
    default:
      return hash_vertices<RngHash, D>;
  }
}

void wrap_around(u32* entries, int n, u32 n_entries) {
  vectorised([=] {
    // Within the unit cube an index passes the end once at most, which spares the division.
    u32 largest = 0;
    for (int i = 0; i < n; ++i) {
      entries[i] = lesser(entries[i], entries[i] - n_entries);
      largest = greater(largest, entries[i]);
    }
    for (int i = 0; largest >= n_entries && i < n; ++i) entries[i] %= n_entries;
  });
}

}  // namespace

Cells::Cells(const Grid& grid, const Level& level, const float* positions, int n_samples)
    : grid_(grid),
      level_(level),
      n_samples_(n_samples),
      n_dims_(grid.axes.size()),
      step_bits_(step_bits(grid.interpolation)) {
  with_known_interpolation(grid.interpolation, [&](auto known) {
    constexpr auto mode = Interpolation(decltype(known)::value);
    for (int d = 0; d < n_dims_; ++d) {
      const auto fill = [&](auto locate) {
        for_each_lane(n_samples, [=, x = positions + d * block_size, scale = level.scales[d],
                                  vertices = vertices_[d], weights = side_weights_[d],
                                  fractions = fractions_[d], rates = rates_[d]](int i) {
          u32 lower;
          float rate = scale;
          const float t = locate(scale, x[i], lower, rate);
          fractions[i] = t, rates[i] = rate;
#pragma GCC unroll 4
          for (int step = 0; step < 1 << step_bits(mode); ++step) {
            vertices[step][i] = lower + step, weights[step][i] = vertex_weight<mode>(t, step).value;
          }
        });
      };
      if (grid.aligns_corners) {
        fill([](auto&&... all) { return locate_between_corners<mode>(all...); });
      } else if (grid.is_fixed_point) {
        fill([](float s, float x, u32& lower, float) { return locate_on_axis<true>(s, x, lower); });
      } else {
        fill(
            [](float s, float x, u32& lower, float) { return locate_on_axis<false>(s, x, lower); });
      }
    }
  });
}

void Cells::draw_corners(u32 seed, u32 first_sample) {
  const int feature = level_.first_feature;
  for (int d = 0; step_bits_ && d < n_dims_; ++d) {
    for_each_lane(n_samples_, [=, lower = vertices_[d][0], weights = side_weights_[d][1]](int i) {
      lower[i] += draw_for_axis(seed, first_sample + i, feature, d) < weights[i];
    });
  }
  step_bits_ = 0;
}

u32* Cells::entries(int corner) {
  PerAxis<u32> coordinates{};
  for (int d = 0; d < n_dims_; ++d) coordinates[d] = vertices_[d][step(corner, d)];
  with_known_dims(n_dims_, [&](auto dims) {
    constexpr int D = decltype(dims)::value;
    if (level_.hashed) {
      return hash_function<D>(grid_.hash)(coordinates, n_samples_, level_.n_entries - 1, entries_);
    }
    std::array<u32, D> strides;
    std::copy_n(level_.strides.begin(), D, strides.begin());
    for_each_lane(n_samples_, [coordinates, strides, entries = &entries_[0]](int i) {
      u32 index = 0;
      for (int d = 0; d < D; ++d) index += coordinates[d][i] * strides[d];
      entries[i] = index;
    });
  });
  if (!level_.hashed) wrap_around(entries_, n_samples_, level_.n_entries);
  return entries_;
}

const float* Cells::weights(int corner) {
  if (step_bits_) return product(corner, 0, side_weights_[0][step(corner, 0)]);
  std::fill_n(weights_, n_samples_, level_.fade);
  return weights_;
}

const float* Cells::slopes(int corner, int axis) {
  with_known_interpolation(grid_.interpolation, [&](auto mode) {
    static_for<4>([&](auto own) {
      if (own.value != step(corner, axis)) return;
      for_each_lane(n_samples_, [slopes = &weights_[0], t = fractions_[axis],
                                 rates = rates_[axis]](int i) {
        slopes[i] =
            rates[i] *
            vertex_weight<Interpolation(decltype(mode)::value)>(t[i], decltype(own)::value).slope;
      });
    });
  });
  return product(corner, axis, weights_);
}

// The product of the corner's weights on all axes, with other numbers standing in on one.
const float* Cells::product(int corner, int axis, const float* replacement) {
  PerAxis<float> factors{};
  for (int d = 0; d < n_dims_; ++d) factors[d] = side_weights_[d][step(corner, d)];
  factors[axis] = replacement;
  with_known_dims(n_dims_, [&](auto dims) {
    for_each_lane(n_samples_, [factors, weights = &weights_[0], fade = level_.fade](int i) {
      float weight = fade * factors[0][i];
      for (int d = 1; d < decltype(dims)::value; ++d) weight *= factors[d][i];
      weights[i] = weight;
    });
  });
  return weights_;
}

}  // namespace fusefield::cpu
