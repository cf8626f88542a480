// Hopper's tensor cores: four warps multiply 64 rows at once, asynchronously, reading shared
// memory. Each warp holds 16 rows of the sums, and of an operand in registers, just as for mma().
#pragma once

#include "fusefield/ptx/memory.cuh"

#if FUSEFIELD_ARCH == 90

namespace fusefield {

// An operand in shared memory, made of 8x8 blocks of 128 contiguous bytes. `k_stride` is the
// distance in bytes between blocks along the summed axis, `mn_stride` along the other.
DEVICE u64 operand_descriptor(const void* first_block, u32 k_stride, u32 mn_stride) {
  const u32 low = (shared_address(first_block) & 0x3ffff) >> 4 | (k_stride >> 4) << 16;
  return u64(mn_stride >> 4) << 32 | low;
}

DEVICE u64 advance_descriptor(u64 descriptor, u32 bytes) {
  return (descriptor & 0xffffffff00000000) | u32(u32(descriptor) + (bytes >> 4));
}

// Between a thread's writes to shared memory and the barrier after which wgmma reads them.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Between a thread's accesses to registers and a wgmma that uses them.
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all committed groups but the newest `Pending`.
template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving accesses to
// a register across wgmma_begin or wgmma_wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_12(i) SUMS_8(i), SUMS_4(i + 8)
#define SUMS_20(i) SUMS_16(i), SUMS_4(i + 16)
#define SUMS_36(i) SUMS_32(i), SUMS_4(i + 32)
#define SUMS_68(i) SUMS_64(i), SUMS_4(i + 64)
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64                                                     \
  NAMES_32                                                           \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_12 NAMES_8 ",%8,%9,%10,%11"
#define NAMES_20 NAMES_16 ",%16,%17,%18,%19"
#define NAMES_36 NAMES_32 ",%32,%33,%34,%35"
#define NAMES_68 NAMES_64 ",%64,%65,%66,%67"
#define WGMMA_OF(kind, n, n_sums, operands, ...)                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n kind " {" NAMES_##n_sums "}, " operands ";" \
               : SUMS_##n_sums(0)                                                                 \
               : __VA_ARGS__)
#define WGMMA(n, ...)                                                                    \
  if constexpr (N == n && is_same<T, half>) WGMMA_OF("k16.f32.f16.f16", n, __VA_ARGS__); \
  if constexpr (N == n && is_same<T, bfloat16>) WGMMA_OF("k16.f32.bf16.bf16", n, __VA_ARGS__)
#define WGMMA_FLOAT8(n, ...) \
  if constexpr (N == n && is_same<T, float8>) WGMMA_OF("k32.f32.e4m3.e4m3", n, __VA_ARGS__)

// sums (64xN) = a (64x16, in registers) times b (16xN), plus sums if `Add`.
// A row of one of b's blocks runs along the summed axis, unless `RowsAlongN`.
template <typename T, int N, bool Add, bool RowsAlongN>
DEVICE void wgmma(float* sums, const u32* a, u64 b) {
  static_assert(N == 16 || N == 32 || N == 64 || N == 128);
#define INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Add)), "n"(int(RowsAlongN))
  WGMMA(16, 8, "{%8,%9,%10,%11}, %12, %13, 1, 1, %14", INPUTS);
  WGMMA(32, 16, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22", INPUTS);
  WGMMA(64, 32, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38", INPUTS);
  WGMMA(128, 64, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70", INPUTS);
  static_assert(!is_same<T, float8> || !RowsAlongN);
  WGMMA_FLOAT8(16, 8, "{%8,%9,%10,%11}, %12, %13, 1, 1", INPUTS);
  WGMMA_FLOAT8(32, 16, "{%16,%17,%18,%19}, %20, %21, 1, 1", INPUTS);
  WGMMA_FLOAT8(64, 32, "{%32,%33,%34,%35}, %36, %37, 1, 1", INPUTS);
  WGMMA_FLOAT8(128, 64, "{%64,%65,%66,%67}, %68, %69, 1, 1", INPUTS);
#undef INPUTS
}

// The same with `a` in shared memory too. The rows of both run along the summed axis.
template <typename T, int N, bool Add>
DEVICE void wgmma_from_shared(float* sums, u64 a, u64 b) {
  static_assert(N == 32 || N == 64 || N == 128);
#define INPUTS "l"(a), "l"(b), "n"(int(Add))
  WGMMA(32, 16, "%16, %17, %18, 1, 1, 0, 0", INPUTS);
  WGMMA(64, 32, "%32, %33, %34, 1, 1, 0, 0", INPUTS);
  WGMMA(128, 64, "%64, %65, %66, 1, 1, 0, 0", INPUTS);
  WGMMA_FLOAT8(32, 16, "%16, %17, %18, 1, 1", INPUTS);
  WGMMA_FLOAT8(64, 32, "%32, %33, %34, 1, 1", INPUTS);
  WGMMA_FLOAT8(128, 64, "%64, %65, %66, 1, 1", INPUTS);
#undef INPUTS
}

// sums (64xN) += the transpose of a (16x64) times b (16xN), both row-major in shared memory.
template <typename T, int N>
DEVICE void wgmma_outer(float* sums, u64 a, u64 b) {
  static_assert(N % 8 == 0 && (N / 16 == 1 || N / 16 == 2 || N / 16 == 4 || N / 16 == 8));
  WGMMA(16, 8, "%8, %9, 1, 1, 1, 1, 1", "l"(a), "l"(b));
  WGMMA(24, 12, "%12, %13, 1, 1, 1, 1, 1", "l"(a), "l"(b));
  WGMMA(32, 16, "%16, %17, 1, 1, 1, 1, 1", "l"(a), "l"(b));
  WGMMA(40, 20, "%20, %21, 1, 1, 1, 1, 1", "l"(a), "l"(b));
  WGMMA(64, 32, "%32, %33, 1, 1, 1, 1, 1", "l"(a), "l"(b));
  WGMMA(72, 36, "%36, %37, 1, 1, 1, 1, 1", "l"(a), "l"(b));
  WGMMA(128, 64, "%64, %65, 1, 1, 1, 1, 1", "l"(a), "l"(b));
  WGMMA(136, 68, "%68, %69, 1, 1, 1, 1, 1", "l"(a), "l"(b));
}

#undef WGMMA
#undef WGMMA_FLOAT8
#undef WGMMA_OF
#undef NAMES_64
#undef NAMES_32
#undef NAMES_16
#undef NAMES_8
#undef NAMES_68
#undef NAMES_36
#undef NAMES_20
#undef NAMES_12
#undef SUMS_68
#undef SUMS_36
#undef SUMS_20
#undef SUMS_12
#undef SUMS_64
#undef SUMS_32
#undef SUMS_16
#undef SUMS_8
#undef SUMS_4

}  // namespace fusefield

#endif
