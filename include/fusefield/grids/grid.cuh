// The geometry of a multiresolution grid: from a position to a cell, and from the cell's corners to
// table entries and weights. Any position gives entries within the table, NaN and Inf included.
//
// Sizes and scales are run-time data, so one compiled kernel serves tables of every size.
#pragma once

#include "fusefield/dual.cuh"
#include "fusefield/encodings/inputs.cuh"
#include "fusefield/grids/cells.cuh"
#include "fusefield/grids/hashes.cuh"

namespace fusefield {

constexpr int max_levels_per_launch = 16;

struct Level {
  float scale;
  u32 resolution;
  u32 n_entries;
  int hashed;
  int n_indexed_axes;
  u32 first_param;
  int first_feature;
  int first_upstream_plane;
};

// How many of a launch's levels count. They are consecutive, from level `first` of their grid on.
struct ActiveLevels {
  const int* of_grid;  // null, or in a CUDA graph the count that each replay reads anew
  int first;
  int most;

  DEVICE int count() const { return of_grid ? lesser(*of_grid - first, most) : most; }
  DEVICE bool include(int index) const { return index < count(); }
};

// Compiles `body` once for hashed levels and once for the others, so that its loops do not ask.
template <typename Level, typename Body>
DEVICE void with_known_indexing(Level level, Body body) {
  static_for<2>([&](auto hashed) {
    if (level.hashed != hashed.value) return;
    Level known = level;
    known.hashed = hashed.value;
    body(known);
  });
}

// Maps the inputs to the unit cube. `Bits` are two float32 for each axis: its low end, and a
// factor.
template <u32... Bits>
struct Box {
  DEVICE static float factor(int axis) { return constant(2 * axis + 1); }
  DEVICE static float map(int axis, float x) {
    return __fmul_rn(x - constant(2 * axis), factor(axis));
  }

 private:
  DEVICE static float constant(int i) {
    constexpr u32 bits[] = {Bits...};
    return __uint_as_float(bits[i]);
  }
};

struct UnitCube {
  DEVICE static float factor(int) { return 1.f; }
  DEVICE static float map(int, float x) { return x; }
};

template <int D, typename Real = float>
struct Cell {
  Vector<u32, D> lower;
  Real upper_weight[D];
  Real slope[D];  // of upper_weight, by the input
};

// The corners that a sample touches when `Axes` axes are blended. A corner is a side on axis 0,
// where neighbours are close in memory, and a number whose bits are the other axes. Those numbers
// come in groups of up to four, which bounds the registers needed in many dimensions.
template <int Axes>
struct Stencil {
  static constexpr int n_sides = Axes ? 2 : 1;
  static constexpr int group_size = Axes > 2 ? 4 : Axes > 1 ? 2 : 1;
  static constexpr int n_groups = (1 << Axes) / n_sides / group_size;

  DEVICE static bool is_upper(int axis, int side, int corner) {
    return axis < Axes && (axis == 0 ? side : corner >> (axis - 1) & 1);
  }

  // The product of the weights on all axes but `skipped`.
  template <int D, typename Real>
  DEVICE static Real weight(const Cell<D, Real>& cell, int side, int corner, int skipped = -1) {
    Real product = 1.f;
    bool is_empty = true;  // the compiler cannot drop products with a tangent of zero
#pragma unroll
    for (int d = 0; d < Axes; ++d) {
      if (d == skipped) continue;
      const Real upper = cell.upper_weight[d];
      const Real factor = is_upper(d, side, corner) ? upper : 1 - upper;
      product = is_empty ? factor : product * factor;
      is_empty = false;
    }
    return product;
  }
};

// It reads `Inputs` of rows `RowWidth` wide. Tables start at multiples of `Alignment` parameters.
template <typename Inputs, typename Bounds, int F, Interpolation Mode, typename Hash,
          bool FixedPoint, bool Stochastic, int RowWidth, int Alignment>
struct Grid {
  static constexpr int D = Inputs::count;
  static constexpr int n_dims = D, n_features = F, alignment = Alignment;
  static constexpr bool is_stochastic = Stochastic, is_fixed_point = FixedPoint;
  static constexpr Interpolation mode = Mode;
  static constexpr float steepest_weight = Mode == Interpolation::Smoothstep ? 1.5f : 1.f;
  using Axes = Inputs;
  using Box = Bounds;
  using Hashing = Hash;
  using Level = fusefield::Level;
  using Tables = const float*;
  using Position = Vector<float, D>;
  using Features = Vector<float, F>;
  using Reads = Stencil<Mode == Interpolation::Nearest ? 0 : D>;

  DEVICE static Position position(const float* x, int i) {
    return position<float>({x, nullptr}, i);
  }

  template <typename Real>
  DEVICE static Vector<Real, D> position(const DualArray<const float>& x, int i) {
    return position_in<Real>(row_of<RowWidth>(x.values, i), row_of<RowWidth>(x.tangents, i));
  }

  // Samples `first` (a multiple of 4) to `first + 4`, in wide loads. Past the end, the last again.
  template <typename Real>
  DEVICE static void four_positions(Vector<Real, D> (&positions)[4],
                                    const DualArray<const float>& x, int first, int n) {
    if (first + 4 <= n) {
      const float* rows = row_of<4 * RowWidth>(x.values, first / 4);
      const float* directions = row_of<4 * RowWidth>(x.tangents, first / 4);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        positions[k] = position_in<Real>(rows + k * RowWidth, directions + k * RowWidth);
      }
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k) positions[k] = position<Real>(x, lesser(first + k, n - 1));
    }
  }

  template <typename Real>
  DEVICE static Cell<D, Real> locate(const Level& level, const Vector<Real, D>& position) {
    Cell<D, Real> cell;
#pragma unroll
    for (int d = 0; d < D; ++d) {
      const float t = locate_on_axis<FixedPoint>(level.scale, value_of(position[d]), cell.lower[d]);
      const float s = level.scale;
      const Taylor weight =
          Mode == Interpolation::Smoothstep
              ? Taylor{t * t * (3 - 2 * t), s * 6 * t * (1 - t), s * s * (6 - 12 * t)}
              : Taylor{t, s, 0.f};
      cell.upper_weight[d] = evaluate(weight, position[d]);
      cell.slope[d] = differentiate(weight, position[d]) * Bounds::factor(d);
    }
    return cell;
  }

  template <typename Corners, typename Real>
  DEVICE static Vector<u32, Corners::group_size> entries(const Level& level,
                                                         const Cell<D, Real>& cell, int side,
                                                         int group) {
    constexpr int n = Corners::group_size;
    Vector<u32, D> vertices[n];
#pragma unroll
    for (int k = 0; k < n; ++k) {
#pragma unroll
      for (int d = 0; d < D; ++d) {
        vertices[k][d] = cell.lower[d] + Corners::is_upper(d, side, group * n + k);
      }
    }
    Vector<u32, n> result;
    if (level.hashed) {
#pragma unroll
      for (int k = 0; k < n; ++k) result[k] = Hash::of(vertices[k]) & (level.n_entries - 1);
      return result;
    }
    u32 largest = 0;
#pragma unroll
    for (int k = 0; k < n; ++k) {
      const u32 index = linear_index(vertices[k], level.resolution, level.n_indexed_axes);
      // Within the unit cube a dense index passes the end once at most, which spares the division.
      result[k] = lesser(index, index - level.n_entries);
      largest = greater(largest, result[k]);
    }
    if (largest >= level.n_entries) {
#pragma unroll
      for (int k = 0; k < n; ++k) result[k] %= level.n_entries;
    }
    return result;
  }

  template <typename T>
  DEVICE static Features load_entry(const T* params, const Level& level, u32 entry) {
    constexpr int n = lesser(F, Alignment);
    // As an array of entries, an address takes one instruction and not three.
    const T* first = reinterpret_cast<const T(*)[F]>(params + level.first_param)[entry];
    Features features;
#pragma unroll
    for (int f = 0; f < F; f += n) {
      const Vector<float, n> part = widen(load_vector<n>(first + f));
#pragma unroll
      for (int k = 0; k < n; ++k) features[f + k] = part[k];
    }
    return features;
  }

  // The part of the features that the corners on one side give, and after it that of their slopes
  // along `NSlopes` axes, which is 0 or D. `fetch` maps an entry to a Vector of floats.
  template <int NSlopes, typename Real, typename Fetch>
  DEVICE static auto interpolate_side(const Level& level, const Cell<D, Real>& cell, int side,
                                      Fetch fetch) {
    constexpr int n = sizeof(fetch(0u)) / sizeof(float);
    constexpr int n_slopes = Reads::n_sides == 2 ? NSlopes : 0;
    Vector<Vector<Real, n>, 1 + NSlopes> sums = {};
#pragma unroll 2
    for (int group = 0; group < Reads::n_groups; ++group) {
      const auto found = entries<Reads>(level, cell, side, group);
#pragma unroll
      for (int k = 0; k < Reads::group_size; ++k) {
        const int corner = group * Reads::group_size + k;
        const auto features = fetch(found[k]);
#pragma unroll
        for (int d = -1; d < n_slopes; ++d) {
          Real weight = Reads::weight(cell, side, corner, d);
          if (d >= 0 && !Reads::is_upper(d, side, corner)) weight = -weight;
#pragma unroll
          for (int f = 0; f < n; ++f) add_product(sums[1 + d][f], weight, features[f]);
        }
      }
    }
#pragma unroll
    for (int k = 0; k < n_slopes * n; ++k) {
      sums[1 + k / n][k % n] = sums[1 + k / n][k % n] * cell.slope[k / n];
    }
    return sums;
  }

  // The features from both sides, added as two lanes with a side each would.
  template <typename Fetch>
  DEVICE static Features interpolate(const Level& level, const Position& position, Fetch fetch) {
    const auto cell = locate(level, position);
    Features sums[Reads::n_sides] = {};
#pragma unroll 2
    for (int group = 0; group < Reads::n_groups; ++group) {
      // All entries come first, because finding them branches, and loads would wait there.
      Vector<u32, Reads::group_size> found[Reads::n_sides];
      with_known_indexing(level, [&](const Level& known) {
#pragma unroll
        for (int side = 0; side < Reads::n_sides; ++side) {
          found[side] = entries<Reads>(known, cell, side, group);
        }
      });
#pragma unroll
      for (int k = 0; k < Reads::n_sides * Reads::group_size; ++k) {
        const int side = k / Reads::group_size, own = k % Reads::group_size;
        const Features features = fetch(found[side][own]);
        const float weight = Reads::weight(cell, side, group * Reads::group_size + own);
#pragma unroll
        for (int f = 0; f < F; ++f) add_product(sums[side][f], weight, features[f]);
      }
    }
#pragma unroll
    for (int f = 0; Reads::n_sides == 2 && f < F; ++f) sums[0][f] += sums[Reads::n_sides - 1][f];
    return sums[0];
  }

  DEVICE static const float* table_of(Tables params, const Level& level) {
    return params + level.first_param;
  }

  // The block rounds the first `n` parameters of a table into shared memory.
  template <typename T>
  DEVICE static void stage(T* copy, const float* table, int n) {
    for_each_loaded<4>(
        threadIdx.x, n / Alignment, blockDim.x,
        [&](int i) { return load_vector<Alignment>(table + Alignment * i); },
        [&](int i, const auto& values) { store_vector(copy + Alignment * i, narrow<T>(values)); });
  }

 private:
  DEVICE static void add_product(float& sum, float a, float b) { sum = fmaf(a, b, sum); }
  DEVICE static void add_product(Dual& sum, Dual a, float b) { sum += a * b; }

  template <typename Real>
  DEVICE static Vector<Real, D> position_in(const float* row, const float* direction) {
    Vector<Real, D> position;
#pragma unroll
    for (int d = 0; d < D; ++d) {
      position[d] = Bounds::map(d, row[Inputs::at(d)]);
      if constexpr (is_dual<Real>)
        position[d].tangent = direction[Inputs::at(d)] * Bounds::factor(d);
    }
    return position;
  }
};

}  // namespace fusefield
