// A grid's arithmetic for one axis or one vertex. The CPU back end compiles this file too.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

// Finds the cell's lower vertex, and returns the fraction within the cell.
template <bool FixedPoint>
DEVICE float locate_on_axis(float scale, float x, u32& lower) {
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

// The number in [0, 1) by which stochastic interpolation picks a side.
DEVICE float draw_for_axis(u32 seed, u32 sample, u32 first_feature, u32 axis) {
  u32 bits = seed + sample * 0x9e3779b1u + (8 * first_feature + axis) * 0x85ebca77u;
  bits = (bits ^ bits >> 16) * 0x45d9f3bu;
  bits = (bits ^ bits >> 16) * 0x45d9f3bu;
  return (bits >> 8) * 0x1p-24f;
}

// A vertex's place in a level that is not hashed, before it wraps around the table.
template <int D>
DEVICE u32 linear_index(const Vector<u32, D>& vertex, u32 resolution, int n_indexed_axes) {
  u32 index = 0, stride = 1;
#pragma unroll
  for (int d = 0; d < D; ++d, stride *= resolution) {
    index += vertex[d] * (d < n_indexed_axes ? stride : 0);
  }
  return index;
}

}  // namespace fusefield
