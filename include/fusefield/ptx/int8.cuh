// int8 on the tensor cores. Layouts are those of mma.cuh and wgmma.cuh, with two values in the
// place of each 16-bit one, and sums are signed integers.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

// The lowest byte of each, the first in the lowest place.
DEVICE u32 pack_bytes(u32 a, u32 b, u32 c, u32 d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// sums (16x8) += a (16x32) times the transpose of b (8x32).
DEVICE void mma_int8(u32* sums, const u32* a, const u32* b) {
#if FUSEFIELD_ARCH >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(b[i / 2]));
  }
#endif
}

#if FUSEFIELD_ARCH == 90
// sums (64xN) = a (64x32, in registers) times the transpose of b (Nx32), plus sums if `Add`.
template <int N, bool Add>
DEVICE void wgmma_int8(u32* sums, const u32* a, u64 b) {
  static_assert(N == 16 || N == 32 || N == 64);
#define SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA(n, names, operands, ...)                                                           \
  if constexpr (N == n)                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" names "}, " operands ";" \
               : __VA_ARGS__                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Add)))
  WGMMA(16, NAMES_8, "{%8,%9,%10,%11}, %12, %13", SUMS_8(0));
  WGMMA(32, NAMES_16, "{%16,%17,%18,%19}, %20, %21", SUMS_8(0), SUMS_8(8));
  WGMMA(64, NAMES_32, "{%32,%33,%34,%35}, %36, %37", SUMS_8(0), SUMS_8(8), SUMS_8(16), SUMS_8(24));
#undef WGMMA
#undef NAMES_32
#undef NAMES_16
#undef NAMES_8
#undef SUMS_8
#undef SUMS_4
}
#endif

}  // namespace fusefield
