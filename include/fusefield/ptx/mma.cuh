// Tensor cores by the warp, from Turing on.
//
// Operands are made of 8x8 blocks of 16-bit values. In a register, lane l holds row l / 4 and
// columns 2 (l % 4) and 2 (l % 4) + 1 of a block. With float8, each of those values is two.
#pragma once

#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// sums (16x8) += a (16x16) times the transpose of b (8x16). The blocks of a are top left, bottom
// left, top right, bottom right; sums holds two values of the top block, then two of the bottom.
template <typename T>
DEVICE void mma(float* sums, const u32* a, const u32* b) {
#if FUSEFIELD_ARCH >= 80
#define MMA(k, types)                                              \
  asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." types           \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "                        \
      "{%8,%9}, {%0,%1,%2,%3};"                                    \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<T, half>) MMA(16, "f16.f16");
  if constexpr (is_same<T, bfloat16>) MMA(16, "bf16.bf16");
  if constexpr (is_same<T, float8>) MMA(32, "e4m3.e4m3");
#undef MMA
#else
  static_assert(is_same<T, half>);
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
  }
#endif
}

// Loads four blocks from shared memory. Lane l points at row l % 8 of block l / 8.
//
// A constant `offset` becomes part of the instruction. Were it added to `row` beforehand, a loop
// would hold every such sum in a register of its own.
template <bool Transpose>
DEVICE void load_four_blocks(u32* blocks, const void* row, int offset = 0) {
#define LOAD(layout)                                                                  \
  asm volatile(                                                                       \
      "{.reg .u32 address; add.u32 address, %4, %5; "                                 \
      "ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0,%1,%2,%3}, [address];}" \
      : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])            \
      : "r"(shared_address(row)), "r"(offset)                                         \
      : "memory")
  if constexpr (Transpose) LOAD(".trans");
  if constexpr (!Transpose) LOAD("");
#undef LOAD
}

#if FUSEFIELD_ARCH >= 90
// The inverse of load_four_blocks<false>.
DEVICE void store_four_blocks(void* row, const u32* blocks) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
      "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3])
      : "memory");
}
#endif

}  // namespace fusefield
