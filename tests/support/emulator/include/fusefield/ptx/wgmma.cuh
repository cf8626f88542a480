#pragma once

#include "fusefield/ptx/convert.cuh"
#include "fusefield/ptx/memory.cuh"

#if FUSEFIELD_ARCH == 90

namespace fusefield {

inline u64 operand_descriptor(const void* first_block, u32 k_stride, u32 mn_stride) {
  if ((shared_address(first_block) | k_stride | mn_stride) % 16) {
    emulator::fail("a wgmma operand's address or strides are misaligned");
  }
  return shared_address(first_block) >> 4 | u64(k_stride >> 4) << 16 | u64(mn_stride >> 4) << 32;
}

inline u64 advance_descriptor(u64 descriptor, u32 bytes) {
  return (descriptor & 0xffffffff00000000) | u32(u32(descriptor) + (bytes >> 4));
}

inline void publish_to_wgmma() { emulator::fence_async_proxy(); }
inline void wgmma_begin() { emulator::wgmma_fence(); }
inline void wgmma_commit() { emulator::wgmma_commit(); }

template <int Pending>
void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

inline void pin(float&) {}
inline void pin(u32&) {}

template <typename T, int N, bool Add, bool RowsAlongN>
void wgmma(float* sums, const u32* a, u64 b) {
  static_assert(N == 16 || N == 32 || N == 64 || N == 128);
  emulator::wgmma_start({N, Add, sums, a, 0, b, false, RowsAlongN, format_of<T>});
}

template <typename T, int N, bool Add>
void wgmma_from_shared(float* sums, u64 a, u64 b) {
  static_assert(N == 32 || N == 64 || N == 128);
  emulator::wgmma_start({N, Add, sums, nullptr, a, b, false, false, format_of<T>});
}

template <typename T, int N>
void wgmma_outer(float* sums, u64 a, u64 b) {
  static_assert(N % 8 == 0 && (N / 16 == 1 || N / 16 == 2 || N / 16 == 4 || N / 16 == 8));
  emulator::wgmma_start({N, true, sums, nullptr, a, b, true, true, format_of<T>});
}

}  // namespace fusefield

#endif
