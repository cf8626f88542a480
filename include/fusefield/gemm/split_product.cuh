// A tile's product in true float32, for GPUs whose tensor cores are 16 times as fast as their
// multiply-adds.
//
// A float32 is exactly the sum of three bfloat16, whose products are exact too. Six of the nine
// are taken: the others lie below the rounding of a float32 product. Tensor cores truncate their
// sums, so they take only 16 terms at a time, and plain additions do the rest.
#pragma once

#include "fusefield/gemm/warp_product.cuh"
#include "fusefield/ptx/saturate.cuh"

namespace fusefield {

template <int Width, bool Transposed, int Run>
struct SplitProduct : WarpProduct<float, void, Width, Transposed, Run> {
  using Warps = WarpProduct<float, void, Width, Transposed, Run>;
  using Warps::across, Warps::down, Warps::n_columns, Warps::n_sums;

  DEVICE static void multiply(float (&sums)[n_sums], const typename Warps::A& a,
                              const typename Warps::B& b) {
    Parts left[down];
#pragma unroll
    for (int i = 0; i < down; ++i) left[i] = load<true>(a, 16 * i);
#pragma unroll
    for (int j = 0; j < across; j += 2) {
      const Parts right = load<false>(b, 8 * j);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float products[down][4] = {};
        // The smallest first. Parts p and q give about 2^(-8 (p + q)) of the product.
#pragma unroll
        for (int rank = 2; rank >= 0; --rank) {
#pragma unroll
          for (int p = 0; p <= rank; ++p) {
#pragma unroll
            for (int i = 0; i < down; ++i) {
              mma<bfloat16>(products[i], left[i].pairs[p], right.pairs[rank - p] + 2 * side);
            }
          }
        }
#pragma unroll
        for (int v = 0; v < 4 * down; ++v) {
          sums[v / 2 * n_columns + 2 * (j + side) + v % 2] += products[v / 4][v % 4];
        }
      }
    }
  }

 private:
  struct Parts {
    u32 pairs[3][4];
  };

  // Values 8 apart on the summed axis share a register, in both operands alike.
  template <bool IsLeft, typename Source>
  DEVICE static Parts load(const Source& operand, int first) {
    u32 low[4], high[4];
    Warps::template load_blocks<IsLeft>(low, operand, first, 0);
    Warps::template load_blocks<IsLeft>(high, operand, first, 8);
    Parts parts;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pair rest = {__uint_as_float(low[i]), __uint_as_float(high[i])};
#pragma unroll
      for (int p = 0; p < 3; ++p) {
        // Inf goes to the last part, which meets only the other operand's first. Later ones may be
        // zero, or have the other sign, which would make NaN. The last part is exact.
        parts.pairs[p][i] = p == 0   ? pack_finite_bfloat16<true>(rest.x, rest.y)
                            : p == 1 ? pack_finite_bfloat16<false>(rest.x, rest.y)
                                     : upper_halves(rest);
        const Pair taken = unpack<bfloat16>(parts.pairs[p][i]);
        rest = {rest.x - taken.x, rest.y - taken.y};
      }
    }
    return parts;
  }

  DEVICE static u32 upper_halves(Pair pair) {
    return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
  }
};

}  // namespace fusefield
