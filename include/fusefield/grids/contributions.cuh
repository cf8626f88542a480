// What each sample adds to a table's gradient: its upstream gradient times a corner's weight, or in
// dual numbers the tangent of that product.
#pragma once

#include "fusefield/grids/grid.cuh"

namespace fusefield {

struct GradientSource {
  DualArray<const float> x;
  DualArray<const float> upstream;  // planes
  SampleCount n_samples;
  const u32* seed;  // of stochastic interpolation
  int stride;
  ActiveLevels active;

  DEVICE int n_samples_for(int level) const { return active.include(level) ? n_samples : 0; }
};

template <typename Grid, typename Number>
struct Contributions {
  using Real = Number;
  static constexpr int D = Grid::n_dims, F = Grid::n_features;
  static constexpr bool draws = Grid::is_stochastic && Grid::Reads::n_sides == 2;
  // A drawn corner takes all of the upstream gradient, but no part of the weights' tangents.
  using Corners = Stencil<Grid::Reads::n_sides == 1 || (draws && !is_dual<Real>) ? 0 : D>;
  using Position = Vector<Real, D>;

  struct Spot : Cell<D, Real> {
    Cell<D> drawn;  // with weights of 0 and 1
  };

  DEVICE static u32 seed(const GradientSource& source) { return draws ? *source.seed : 0; }

  DEVICE static Position position(const GradientSource& source, int i) {
    return Grid::template position<Real>(source.x, i);
  }

  // Samples `first` (a multiple of 4) to `first + 4`. Past the end, the last again.
  DEVICE static void four_positions(Position (&positions)[4], const GradientSource& source,
                                    int first) {
    Grid::four_positions(positions, source.x, first, source.n_samples);
  }

  DEVICE static Real upstream(const GradientSource& source, const Level& level, int f, int i) {
    return source.upstream.template load<Real>((level.first_upstream_plane + f) * source.stride +
                                               i);
  }

  // The same samples. Past the end, zero.
  DEVICE static void four_upstream(Real (&values)[4], const GradientSource& source,
                                   const Level& level, int f, int first) {
    const int offset = (level.first_upstream_plane + f) * source.stride + first;
    const auto loaded = load_vector<4>(source.upstream.values + offset);
    Vector<float, 4> tangents;
    if constexpr (is_dual<Real>) tangents = load_vector<4>(source.upstream.tangents + offset);
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      values[s] = loaded[s];
      if constexpr (is_dual<Real>) values[s].tangent = tangents[s];
      if (s > 0 && first + s >= int(source.n_samples)) values[s] = 0.f;
    }
  }

  DEVICE static Spot locate(const Level& level, const Position& position, u32 seed, int i) {
    Spot spot = {Grid::locate(level, position)};
    if constexpr (draws) {
#pragma unroll
      for (int d = 0; d < D; ++d) {
        const bool is_upper =
            draw_for_axis(seed, i, level.first_feature, d) < value_of(spot.upper_weight[d]);
        spot.drawn.upper_weight[d] = is_upper;
        if constexpr (!is_dual<Real>) spot.lower[d] += is_upper;
      }
    }
    return spot;
  }

  // For float only: the upper side's part of what both sides of a corner get, and their weight.
  DEVICE static float share(const Spot& spot, int) {
    return Corners::n_sides == 2 ? value_of(spot.upper_weight[0]) : 0.f;
  }
  DEVICE static Real weight_of_both_sides(const Spot& spot, int corner) {
    return Corners::weight(spot, 0, corner, 0);
  }

  DEVICE static float term(const Spot& spot, int side, int corner, Real upstream) {
    Real weight = Corners::weight(spot, side, corner);
    if constexpr (draws && is_dual<Real>) weight.value = Corners::weight(spot.drawn, side, corner);
    return result_of(upstream * weight);
  }

  // The magnitude_bits that no term of this sample exceeds.
  DEVICE static u32 bound(const Level& level, const Position& position, Real upstream) {
    if constexpr (is_dual<Real> && Corners::n_sides == 2) {
      float speed = 0.f;
#pragma unroll
      for (int d = 0; d < D; ++d) speed += fabsf(position[d].tangent);
      speed *= fabsf(level.scale) * Grid::steepest_weight;
      return magnitude_bits(fabsf(upstream.tangent) + fabsf(upstream.value) * speed);
    } else {
      return magnitude_bits(result_of(upstream));
    }
  }
};

}  // namespace fusefield
