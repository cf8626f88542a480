// Grids that multiply each other, such as planes and lines, looked up as one. To an encoding's tree
// they are a single grid over all their inputs, so that no factor's features reach memory. One
// `Spline` alone is a product too.
//
// blockIdx.y is the level. Adjacent lanes share a sample and take `V` features each, so that
// together they read whole entries.
#pragma once

#include "fusefield/grids/spline_grid.cuh"

namespace fusefield {

template <typename T, typename Inputs, int F, int V, typename... Factors>
struct GridProduct {
  using Storage = T;
  static constexpr int n_factors = sizeof...(Factors), n_dims = Inputs::count;
  static constexpr int n_own_features = V, n_lanes = F / V;
  static constexpr int max_levels = lesser(max_levels_per_launch, 32 / n_factors);

  struct Job {
    int first_feature;
    int first_upstream_plane;
    SplineLevel factors[n_factors];
  };

  struct Tables {
    const float* params;
    Job jobs[max_levels];
  };

  DEVICE static int sample() { return global_thread_index() / n_lanes; }
  DEVICE static int first_own_feature() { return threadIdx.x % n_lanes * V; }

  // Calls visit(its number, a value of its type, its rows) for each factor. See `Spline::blend`.
  template <typename Real, bool HasSlopes, typename Visit>
  DEVICE static void for_each_factor(const Tables& tables, const ActiveLevels& active,
                                     const DualArray<const float>& x, int i, Visit visit) {
    int k = 0;
    const auto look_up = [&](auto factor) {
      using Factor = decltype(factor);
      const SplineLevel& level = tables.jobs[blockIdx.y].factors[k];
      const auto position = Factor::template position<Real>(x, i);
      visit(k++, factor,
            Factor::template blend<T, V, HasSlopes>(tables.params, level, level.fade(active),
                                                    position, first_own_feature()));
    };
    (look_up(Factors{}), ...);
  }

  // A row of this lane's features, and with `HasSlopes` one of their slopes along each axis.
  template <typename Real, bool HasSlopes>
  DEVICE static auto multiply(const Tables& tables, const ActiveLevels& active,
                              const DualArray<const float>& x, int i) {
    constexpr int n_slopes = HasSlopes ? n_dims : 0;
    Vector<Vector<Real, V>, 1 + n_slopes> total = {};
    for_each_factor<Real, HasSlopes>(tables, active, x, i,
                                     [&](int k, auto factor, const auto& own) {
                                       using Axes = typename decltype(factor)::Axes;
#pragma unroll
                                       for (int f = 0; f < V; ++f) {
                                         const Real before = k ? total[0][f] : Real(1.f);
#pragma unroll
                                         for (int axis = 0; axis < n_slopes; ++axis) {
                                           Real& slope = total[1 + axis][f];
                                           const u32 own_axis = Axes::axis_of(Inputs::at(axis));
                                           if (k) slope = slope * own[0][f];
                                           if (own_axis < Axes::count)
                                             slope += before * own[1 + own_axis][f];
                                         }
                                         total[0][f] = before * own[0][f];
                                       }
                                     });
    return total;
  }
};

}  // namespace fusefield
