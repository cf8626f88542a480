// What each sample adds to the gradient of a `Spline`'s table.
#pragma once

#include "fusefield/grids/contributions.cuh"
#include "fusefield/grids/spline_grid.cuh"

namespace fusefield {

// The upstream gradients of a feature, of its slopes along D axes, and of its Laplacian over the
// axes in the mask `Summed`. They lie in `NChannels` planes, as in jets/curve.cuh.
template <int D, int NChannels, u32 Summed>
struct JetGradient {
  static constexpr int n_channels = NChannels;
  static constexpr u32 summed = Summed;
  float value, slopes[D], laplacian;

  DEVICE JetGradient operator*(float factor) const {
    JetGradient scaled = {value * factor, {}, laplacian * factor};
#pragma unroll
    for (int d = 0; d < D; ++d) scaled.slopes[d] = slopes[d] * factor;
    return scaled;
  }
};

// The type of a position, in a pass whose upstream gradients are `Real`.
template <typename Real>
struct CoordinateOf {
  using Type = float;
};
template <>
struct CoordinateOf<Dual> {
  using Type = Dual;
};
template <typename Real>
using Coordinate = typename CoordinateOf<Real>::Type;

template <typename Base, typename Placement, typename Real>
struct Contributions<Spline<Base, Placement>, Real> : Contributions<Base, Coordinate<Real>> {
  using Grid = Spline<Base, Placement>;
  using Level = typename Grid::Level;
  using Plain = Contributions<Base, Coordinate<Real>>;
  using Position = typename Plain::Position;
  static constexpr int D = Grid::n_dims;
  static constexpr bool draws = Plain::draws;
  using Corners = SplineStencil<D, draws && !has_derivatives<Real> ? 0 : step_bits(Base::mode)>;

  struct Spot : Grid::template Spot<Coordinate<Real>> {
    int drawn;  // the steps to a drawn corner, as bits
  };

  DEVICE static Real upstream(const GradientSource& source, const Level& level, int f, int i) {
    if constexpr (is_same<Real, Coordinate<Real>>) {
      return Plain::upstream(source, level, f, i) * level.fade(source.active);
    } else {
      const int plane = (level.first_upstream_plane + f) * Real::n_channels;
      const auto channel = [&](int c) {
        return source.upstream.values[(plane + c) * source.stride + i];
      };
      Real jet = {channel(0), {}, Real::summed ? channel(Real::n_channels - 1) : 0.f};
#pragma unroll
      for (int d = 0; d < D; ++d) jet.slopes[d] = channel(1 + Base::Axes::at(d));
      return jet * level.fade(source.active);
    }
  }

  DEVICE static void four_upstream(Real (&values)[4], const GradientSource& source,
                                   const Level& level, int f, int first) {
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      values[s] =
          first + s < int(source.n_samples) ? upstream(source, level, f, first + s) : Real{};
    }
  }

  DEVICE static Spot locate(const Level& level, const Position& position, u32 seed, int i) {
    Spot spot = {Grid::locate(level, position, i), 0};
#pragma unroll
    for (int d = 0; draws && d < D; ++d) {
      const bool is_upper =
          draw_for_axis(seed, i, level.first_feature, d) < spot.weight(d, 1).value;
      spot.drawn |= is_upper << d;
      if (Corners::n_sides == 1) spot.lower[d] += is_upper;
    }
    return spot;
  }

  DEVICE static float share(const Spot& spot, int corner) {
    if (Corners::n_sides == 1) return 0.f;
    const float upper = weight(spot, 0, 1, corner).value;
    return Base::mode == Interpolation::Cubic ? upper / (weight(spot, 0, 0, corner).value + upper)
                                              : upper;
  }

  DEVICE static float weight_of_both_sides(const Spot& spot, int corner) {
    float product = 1.f;
    if (Base::mode == Interpolation::Cubic) {
      product = weight(spot, 0, 0, corner).value + weight(spot, 0, 1, corner).value;
    }
#pragma unroll
    for (int d = 1; d < D; ++d) product *= weight(spot, d, 0, corner).value;
    return product;
  }

  DEVICE static float term(const Spot& spot, int side, int corner, const Real& upstream) {
    if constexpr (is_same<Real, Coordinate<Real>>) {
      Real product = evaluate(weight(spot, 0, side, corner), spot.position[0]);
#pragma unroll
      for (int d = 1; d < D; ++d) {
        product = product * evaluate(weight(spot, d, side, corner), spot.position[d]);
      }
      if constexpr (draws && is_dual<Real>) product.value = 2 * corner + side == spot.drawn;
      return result_of(upstream * product);
    } else {
      // Each derivative falls on one axis, so their sum is the tangent of a product.
      Dual product = {1.f, upstream.value};
#pragma unroll
      for (int d = 0; d < D; ++d) {
        const Taylor own = weight(spot, d, side, corner);
        const float factor = Base::Box::factor(d);
        float derivatives = upstream.slopes[d] * own.slope;
        if (Real::summed >> d & 1) derivatives += upstream.laplacian * own.curvature * factor;
        product = product * Dual{own.value, derivatives * factor};
      }
      return product.tangent;
    }
  }

  DEVICE static u32 bound(const Level& level, const Position& position, const Real& upstream) {
    if constexpr (is_same<Real, Coordinate<Real>>) {
      // The level's own scale is that of its finest axis, unless that is below 1.
      fusefield::Level steepest = level;
      steepest.scale = greater(level.scale, 1.f);
      return Plain::bound(steepest, position, upstream);
    } else {
      constexpr float most_curved = Base::mode == Interpolation::Smoothstep ? 6.f
                                    : Base::mode == Interpolation::Cubic    ? 2.f
                                                                            : 0.f;
      float sum = fabsf(upstream.value);
#pragma unroll
      for (int d = 0; Corners::n_sides == 2 && d < D; ++d) {
        const float rate = fabsf(level.scales[d] * Base::Box::factor(d));
        sum += fabsf(upstream.slopes[d]) * rate * Base::steepest_weight;
        if (Real::summed >> d & 1) sum += fabsf(upstream.laplacian) * rate * rate * most_curved;
      }
      return magnitude_bits(sum);
    }
  }

 private:
  DEVICE static Taylor weight(const Spot& spot, int axis, int side, int corner) {
    if (Corners::n_sides == 1) return {1.f, 0.f, 0.f};
    return spot.weight(axis, Corners::step(axis, side, corner));
  }
};

}  // namespace fusefield
