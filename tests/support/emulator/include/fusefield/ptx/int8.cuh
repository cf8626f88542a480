#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

inline u32 pack_bytes(u32 a, u32 b, u32 c, u32 d) {
  return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24;
}

inline void mma_int8(u32* sums, const u32* a, const u32* b) {
  emulator::mma(reinterpret_cast<float*>(sums), a, b, emulator::Format::int8);
}

#if FUSEFIELD_ARCH == 90
template <int N, bool Add>
void wgmma_int8(u32* sums, const u32* a, u64 b) {
  static_assert(N == 16 || N == 32 || N == 64);
  emulator::wgmma_start(
      {N, Add, reinterpret_cast<float*>(sums), a, 0, b, false, false, emulator::Format::int8});
}
#endif

}  // namespace fusefield
