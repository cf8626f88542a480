// Samples that lie on a level's vertices, one cell apart per unit. A Linear grid's slopes there are
// the differences between neighbours, so their squares get a gradient as any jets do.
#pragma once

#include "fusefield/grids/spline_grid.cuh"

namespace fusefield {

struct VertexLevel : SplineLevel {
  u32 sides[max_grid_dims];
  u32 n_listed;  // all its vertices, if the samples go through them in turn, and else 0
  float weight;  // of each squared difference

  // A level that is fading in counts whole.
  DEVICE float fade(const ActiveLevels&) const { return 1.f; }
};

struct Vertices {
  using Level = VertexLevel;

  // `draw` is 32 random bits.
  template <typename Base>
  DEVICE static Place place(const Level& level, int axis, float draw, int i) {
    if (!level.n_listed) return {__umulhi(__float_as_uint(draw), level.sides[axis]), 0.f, 1.f};
    u32 rest = i;
#pragma unroll
    for (int d = 0; d < axis; ++d) rest /= level.sides[d];
    return {rest % level.sides[axis], 0.f, 1.f};
  }
};

}  // namespace fusefield
