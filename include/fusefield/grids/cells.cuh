// A grid's arithmetic for one axis or one vertex. The CPU back end compiles this file too.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

enum class Interpolation { Nearest, Linear, Smoothstep, Cubic };

// How many vertices along an axis a sample reads, as a power of two.
__device__ constexpr int step_bits(Interpolation mode) {
  return mode == Interpolation::Nearest ? 0 : mode == Interpolation::Cubic ? 2 : 1;
}

// The weight of the vertex that is `step` above the cell's lower one, by the fraction `t`.
template <Interpolation Mode>
DEVICE Taylor vertex_weight(float t, int step) {
  if (Mode == Interpolation::Nearest) return {1.f, 0.f, 0.f};
  if (Mode == Interpolation::Cubic) {
    const float sign = step % 2 ? 1.f : -1.f, u = step % 2 ? t : 1 - t;
    if (step % 3 == 0) return {u * u * u * (1.f / 6), sign * 0.5f * u * u, u};
    return {2.f / 3 + u * u * (0.5f * u - 1), sign * u * (1.5f * u - 2), 3 * u - 2};
  }
  const Taylor upper = Mode == Interpolation::Linear
                           ? Taylor{t, 1.f, 0.f}
                           : Taylor{t * t * (3 - 2 * t), 6 * t * (1 - t), 6 - 12 * t};
  return step ? upper : Taylor{1 - upper.value, -upper.slope, -upper.curvature};
}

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

// The same with vertices at 0 and 1, to which x is clamped. `rate` is the fraction's slope.
template <Interpolation Mode>
DEVICE float locate_between_corners(float scale, float x, u32& lower, float& rate) {
  const float inside = x < 0 ? 0.f : x > 1 ? 1.f : x;
  rate = inside == x ? scale : 0.f;
  if (Mode == Interpolation::Nearest) return locate_on_axis<false>(scale, inside, lower);
  const float position = __fmul_rn(scale, inside), cell = lesser(floorf(position), scale - 1);
  lower = __float2int_rd(cell);
  return position - cell;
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
