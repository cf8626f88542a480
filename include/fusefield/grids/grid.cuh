// The geometry of a multiresolution grid: from a position to a cell, and from the cell's corners to
// table entries and weights. Any position gives entries within the table, NaN and Inf included.
//
// Sizes and scales are run-time data, so one compiled kernel serves tables of every size.
#pragma once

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

// Compiles `body` once for hashed levels and once for the others, so that its loops do not ask.
template <typename Body>
DEVICE void with_known_indexing(Level level, Body body) {
  static_for<2>([&](auto hashed) {
    if (level.hashed != hashed.value) return;
    Level known = level;
    known.hashed = hashed.value;
    body(known);
  });
}

enum class Interpolation { Nearest, Linear, Smoothstep };

template <int D>
struct Cell {
  Vector<u32, D> lower;
  float upper_weight[D];
  float slope[D];  // of upper_weight, by the input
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
  template <int D>
  DEVICE static float weight(const Cell<D>& cell, int side, int corner, int skipped = -1) {
    float product = 1.f;
#pragma unroll
    for (int d = 0; d < Axes; ++d) {
      const float upper = cell.upper_weight[d];
      if (d != skipped) product *= is_upper(d, side, corner) ? upper : 1 - upper;
    }
    return product;
  }
};

// Inputs `FirstInput` to `FirstInput + D` of rows `RowWidth` wide. Tables start at multiples of
// `Alignment` parameters.
template <int D, int F, Interpolation Mode, typename Hash, bool FixedPoint, bool Stochastic,
          int RowWidth, int FirstInput, int Alignment>
struct Grid {
  static constexpr int n_dims = D, n_features = F, alignment = Alignment;
  using Position = Vector<float, D>;
  using Features = Vector<float, F>;
  using Reads = Stencil<Mode == Interpolation::Nearest ? 0 : D>;
  using Writes = Stencil<Mode == Interpolation::Nearest || Stochastic ? 0 : D>;

  DEVICE static Position position(const float* x, int i) {
    return position_in(row_of<RowWidth>(x, i));
  }

  // Samples `first` (a multiple of 4) to `first + 4`, in wide loads. Past the end, the last again.
  DEVICE static void four_positions(Position (&positions)[4], const float* x, int first, int n) {
    if (first + 4 <= n) {
      const float* rows = row_of<4 * RowWidth>(x, first / 4);
#pragma unroll
      for (int k = 0; k < 4; ++k) positions[k] = position_in(rows + k * RowWidth);
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k) positions[k] = position(x, lesser(first + k, n - 1));
    }
  }

  DEVICE static Cell<D> locate(const Level& level, const Position& position) {
    Cell<D> cell;
#pragma unroll
    for (int d = 0; d < D; ++d) {
      const float t = locate_on_axis(level.scale, position[d], cell.lower[d]);
      const bool smooth = Mode == Interpolation::Smoothstep;
      cell.upper_weight[d] = smooth ? t * t * (3 - 2 * t) : t;
      cell.slope[d] = smooth ? level.scale * 6 * t * (1 - t) : level.scale;
    }
    return cell;
  }

  // The cell whose `Writes` corners receive sample i's gradient.
  DEVICE static Cell<D> locate_for_writing(const Level& level, const Position& position, u32 seed,
                                           int i) {
    Cell<D> cell = locate(level, position);
    if constexpr (Stochastic && Mode != Interpolation::Nearest) {
#pragma unroll
      for (int d = 0; d < D; ++d) {
        u32 bits = seed + i * 0x9e3779b1u + (8 * level.first_feature + d) * 0x85ebca77u;
        bits = (bits ^ bits >> 16) * 0x45d9f3bu;
        bits = (bits ^ bits >> 16) * 0x45d9f3bu;
        cell.lower[d] += (bits >> 8) * 0x1p-24f < cell.upper_weight[d];
      }
    }
    return cell;
  }

  template <typename Corners>
  DEVICE static Vector<u32, Corners::group_size> entries(const Level& level, const Cell<D>& cell,
                                                         int side, int group) {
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
      u32 index = 0, stride = 1;
#pragma unroll
      for (int d = 0; d < D; ++d, stride *= level.resolution) {
        index += vertices[k][d] * (d < level.n_indexed_axes ? stride : 0);
      }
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

  DEVICE static Features load_entry(const float* params, const Level& level, u32 entry) {
    constexpr int n = lesser(F, Alignment);
    const float* first = params + level.first_param + u64(entry) * F;
    Features features;
#pragma unroll
    for (int f = 0; f < F; f += n) {
      const Vector<float, n> part = load_vector<n>(first + f);
#pragma unroll
      for (int k = 0; k < n; ++k) features[f + k] = part[k];
    }
    return features;
  }

  // Calls visit(corner, features) for the corners on one side. `fetch` maps an entry to features.
  template <typename Fetch, typename Visit>
  DEVICE static void read_side(const Level& level, const Cell<D>& cell, int side, Fetch fetch,
                               Visit visit) {
#pragma unroll 2
    for (int group = 0; group < Reads::n_groups; ++group) {
      const auto found = entries<Reads>(level, cell, side, group);
#pragma unroll
      for (int k = 0; k < Reads::group_size; ++k) {
        visit(group * Reads::group_size + k, fetch(found[k]));
      }
    }
  }

  template <typename Fetch>
  DEVICE static Features interpolate_side(const Level& level, const Cell<D>& cell, int side,
                                          Fetch fetch) {
    Features sum = {};
    read_side(level, cell, side, fetch, [&](int corner, const Features& features) {
      const float weight = Reads::weight(cell, side, corner);
#pragma unroll
      for (int f = 0; f < F; ++f) sum[f] = fmaf(weight, features[f], sum[f]);
    });
    return sum;
  }

 private:
  DEVICE static Position position_in(const float* row) {
    Position position;
#pragma unroll
    for (int d = 0; d < D; ++d) position[d] = row[FirstInput + d];
    return position;
  }

  // Returns the fraction within the cell.
  DEVICE static float locate_on_axis(float scale, float x, u32& lower) {
    if constexpr (FixedPoint) {
      const u32 size = scale > 1 ? greater(__float2uint_rd(0x1p32f / scale), 1u) : 0xffffffff;
      const u32 shifted = __float_as_uint(x) + size / 2;
      lower = shifted / size + (shifted < size / 2 ? __float2uint_rd(scale) : 0);
      return float(shifted % size) * (scale * 0x1p-32f);
    } else {
      const float position = fmaf(scale, x, 0.5f);
      lower = __float2int_rd(position);
      return position - floorf(position);
    }
  }
};

}  // namespace fusefield
