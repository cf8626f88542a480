#include "cells.h"

#include <algorithm>
#include <array>

#include "fusefield/grids/cells.cuh"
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
    : grid_(grid), level_(level), n_samples_(n_samples), n_dims_(grid.axes.size()) {
  n_blended_axes_ = grid.interpolation == Interpolation::Nearest ? 0 : n_dims_;
  const float scale = level.scale;
  const bool is_smooth = grid.interpolation == Interpolation::Smoothstep;
  for (int d = 0; d < n_dims_; ++d) {
    const auto locate = [&](auto is_fixed_point) {
      const float* x = positions + d * block_size;
      for_each_lane(n_samples, [=, vertices = vertices_[d], weights = side_weights_[d],
                                fractions = fractions_[d]](int i) {
        u32 lower;
        const float t = locate_on_axis<decltype(is_fixed_point)::value>(scale, x[i], lower);
        const float upper_weight = is_smooth ? t * t * (3 - 2 * t) : t;
        vertices[0][i] = lower, vertices[1][i] = lower + 1;
        weights[0][i] = 1 - upper_weight, weights[1][i] = upper_weight;
        fractions[i] = t;
      });
    };
    grid.is_fixed_point ? locate(std::true_type{}) : locate(std::false_type{});
  }
}

void Cells::draw_corners(u32 seed, u32 first_sample) {
  const int feature = level_.first_feature;
  for (int d = 0; d < n_blended_axes_; ++d) {
    for_each_lane(n_samples_, [=, lower = vertices_[d][0], weights = side_weights_[d][1]](int i) {
      lower[i] += draw_for_axis(seed, first_sample + i, feature, d) < weights[i];
    });
  }
  n_blended_axes_ = 0;
}

u32* Cells::entries(int corner) {
  PerAxis<u32> coordinates{};
  for (int d = 0; d < n_dims_; ++d) coordinates[d] = vertices_[d][corner >> d & 1];
  with_known_dims(n_dims_, [&](auto dims) {
    constexpr int D = decltype(dims)::value;
    if (level_.hashed) {
      return hash_function<D>(grid_.hash)(coordinates, n_samples_, level_.n_entries - 1, entries_);
    }
    for_each_lane(n_samples_, [coordinates, entries = &entries_[0], resolution = level_.resolution,
                               n_axes = level_.n_indexed_axes](int i) {
      entries[i] = linear_index(vertex_of<D>(coordinates, i), resolution, n_axes);
    });
  });
  if (!level_.hashed) wrap_around(entries_, n_samples_, level_.n_entries);
  return entries_;
}

const float* Cells::weights(int corner) {
  if (n_blended_axes_) return product(corner, 0, side_weights_[0][corner & 1]);
  std::fill_n(weights_, n_samples_, 1.f);
  return weights_;
}

const float* Cells::slopes(int corner, int axis) {
  const float scale = corner >> axis & 1 ? level_.scale : -level_.scale;
  const bool is_smooth = grid_.interpolation == Interpolation::Smoothstep;
  for_each_lane(n_samples_, [=, slopes = &weights_[0], t = fractions_[axis]](int i) {
    const float fraction = t[i];
    slopes[i] = is_smooth ? scale * 6 * fraction * (1 - fraction) : scale;
  });
  return product(corner, axis, weights_);
}

// The product of the corner's weights on all axes, with other numbers standing in on one.
const float* Cells::product(int corner, int axis, const float* replacement) {
  PerAxis<float> factors{};
  for (int d = 0; d < n_dims_; ++d) factors[d] = side_weights_[d][corner >> d & 1];
  factors[axis] = replacement;
  with_known_dims(n_dims_, [&](auto dims) {
    for_each_lane(n_samples_, [factors, weights = &weights_[0]](int i) {
      float weight = factors[0][i];
      for (int d = 1; d < decltype(dims)::value; ++d) weight *= factors[d][i];
      weights[i] = weight;
    });
  });
  return weights_;
}

}  // namespace fusefield::cpu
