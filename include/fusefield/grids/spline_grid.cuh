// Grids in their general form: a vertex's weight is a product of one polynomial for each axis, and
// every axis has its own scale. That covers cubic, aligned, wide and fading grids, and any grid's
// Laplacian. `Grid` alone is quicker for the rest.
#pragma once

#include "fusefield/grids/grid.cuh"

namespace fusefield {

constexpr int max_grid_dims = 7;

struct SplineLevel : Level {
  float scales[max_grid_dims];
  u32 strides[max_grid_dims];  // of an index that is not hashed
  float planned_fade;
  int number;  // within its grid

  // The factor on its features. See base/live_levels.py.
  DEVICE float fade(const ActiveLevels& active) const {
    if (!active.of_grid) return planned_fade;
    return __saturatef(float(active.of_grid[1] - (number << 20)) * 0x1p-20f);
  }
};

// A sample's place along one axis. `rate` is the slope of `fraction` by the position.
struct Place {
  u32 lower;
  float fraction, rate;
};

struct OffsetCells {
  using Level = SplineLevel;

  template <typename Base>
  DEVICE static Place place(const Level& level, int axis, float x, int) {
    u32 lower;
    const float fraction = locate_on_axis<Base::is_fixed_point>(level.scales[axis], x, lower);
    return {lower, fraction, level.scales[axis]};
  }
};

struct AlignedCells {
  using Level = SplineLevel;

  template <typename Base>
  DEVICE static Place place(const Level& level, int axis, float x, int) {
    Place at;
    at.fraction = locate_between_corners<Base::mode>(level.scales[axis], x, at.lower, at.rate);
    return at;
  }
};

// As `Stencil`, for 2^Bits vertices along each of D axes.
template <int D, int Bits>
struct SplineStencil {
  static constexpr int n_sides = Bits ? 2 : 1, n_corners = (1 << Bits * D) / n_sides;
  static constexpr int group_size = lesser(n_corners, 4), n_groups = n_corners / group_size;

  DEVICE static int step(int axis, int side, int corner) {
    return (2 * corner + side) >> Bits * axis & ((1 << Bits) - 1);
  }
};

// `Base` is a `Grid`, and `Placement` says where a position falls.
template <typename Base, typename Placement>
struct Spline : Base {
  static constexpr int D = Base::n_dims, F = Base::n_features;
  using Level = typename Placement::Level;
  using Reads = SplineStencil<D, step_bits(Base::mode)>;

  template <typename Real>
  struct Spot {
    Vector<u32, D> lower;
    float fraction[D], rate[D];
    Vector<Real, D> position;

    // Along one axis, with derivatives by the position.
    DEVICE Taylor weight(int axis, int step) const {
      const Taylor own = vertex_weight<Base::mode>(fraction[axis], step);
      return {own.value, own.slope * rate[axis], own.curvature * rate[axis] * rate[axis]};
    }
  };

  template <typename Real>
  DEVICE static Spot<Real> locate(const Level& level, const Vector<Real, D>& position, int i) {
    Spot<Real> spot;
    spot.position = position;
#pragma unroll
    for (int d = 0; d < D; ++d) {
      const Place at = Placement::template place<Base>(level, d, value_of(position[d]), i);
      spot.lower[d] = at.lower, spot.fraction[d] = at.fraction, spot.rate[d] = at.rate;
    }
    return spot;
  }

  DEVICE static u32 entry(const Level& level, const Vector<u32, D>& vertex) {
    if (level.hashed) return Base::Hashing::of(vertex) & (level.n_entries - 1);
    u32 index = 0;
#pragma unroll
    for (int d = 0; d < D; ++d) index += vertex[d] * level.strides[d];
    return index < level.n_entries ? index : index % level.n_entries;
  }

  template <typename Corners, typename Real>
  DEVICE static Vector<u32, Corners::group_size> entries(const Level& level, const Spot<Real>& spot,
                                                         int side, int group) {
    Vector<u32, Corners::group_size> result;
#pragma unroll
    for (int k = 0; k < Corners::group_size; ++k) {
      Vector<u32, D> vertex;
#pragma unroll
      for (int d = 0; d < D; ++d) {
        vertex[d] = spot.lower[d] + Corners::step(d, side, group * Corners::group_size + k);
      }
      result[k] = entry(level, vertex);
    }
    return result;
  }

  // `V` features of an entry from `first` on, rounded to `T`.
  template <typename T, int V>
  DEVICE static Vector<float, V> load(const float* params, const Level& level, u32 entry,
                                      int first) {
    constexpr int n = lesser(V, Base::alignment);
    Vector<float, V> features;
#pragma unroll
    for (int f = 0; f < V; f += n) {
      const auto part = load_vector<n>(params + level.first_param + u64(entry) * F + first + f);
#pragma unroll
      for (int k = 0; k < n; ++k) features[f + k] = part[k];
    }
    return widen(narrow<T>(features));
  }

  // Rows of `V` features from `first` on: their values, rounded to `T`; with `HasSlopes` their
  // slopes by the input of each axis; and their Laplacian over the axes in the mask `Summed`.
  template <typename T, int V, bool HasSlopes, u32 Summed = 0, typename Real>
  DEVICE static auto blend(const float* params, const Level& level, float fade,
                           const Vector<Real, D>& position, int first) {
    constexpr int n_slopes = HasSlopes ? D : 0, n_rows = 1 + n_slopes + (Summed != 0);
    Vector<Vector<Real, V>, n_rows> sums = {};
    if (fade == 0) return sums;
    const Spot<Real> spot = locate(level, position, 0);
#pragma unroll 2
    for (int part = 0; part < Reads::n_sides * Reads::n_groups; ++part) {
      const int side = part % Reads::n_sides, group = part / Reads::n_sides;
      const auto found = entries<Reads>(level, spot, side, group);
#pragma unroll
      for (int k = 0; k < Reads::group_size; ++k) {
        const auto features = load<T, V>(params, level, found[k], first);
        const auto weights =
            weights_of<n_slopes, Summed>(spot, side, group * Reads::group_size + k, fade);
#pragma unroll
        for (int v = 0; v < n_rows * V; ++v) sums[v / V][v % V] += weights[v / V] * features[v % V];
      }
    }
#pragma unroll
    for (int f = 0; f < V; ++f) {
      sums[0][f] = evaluate(Taylor{round_to<T>(value_of(sums[0][f])), 1.f, 0.f}, sums[0][f]);
    }
    return sums;
  }

 private:
  // What one vertex counts for in each of the rows.
  template <int NSlopes, u32 Summed, typename Real>
  DEVICE static auto weights_of(const Spot<Real>& spot, int side, int corner, float fade) {
    constexpr int laplacian = 1 + NSlopes, n_rows = laplacian + (Summed != 0);
    Vector<Real, n_rows> rows = {fade};
#pragma unroll
    for (int d = 0; d < D; ++d) {
      const Taylor own = spot.weight(d, Reads::step(d, side, corner));
      const Real weight = evaluate(own, spot.position[d]), before = rows[0];
      const float factor = Base::Box::factor(d);
#pragma unroll
      for (int row = 0; row < n_rows; ++row) {
        if (row <= d || row == laplacian) rows[row] = rows[row] * weight;
        if (row == 1 + d) rows[row] = before * differentiate(own, spot.position[d]) * factor;
        if (row == laplacian && Summed >> d & 1)
          rows[row] += before * (own.curvature * factor * factor);
      }
    }
    return rows;
  }
};

}  // namespace fusefield
