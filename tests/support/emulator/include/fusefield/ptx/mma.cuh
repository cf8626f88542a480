#pragma once

#include "fusefield/ptx/convert.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

template <typename T>
void mma(float* sums, const u32* a, const u32* b) {
  emulator::mma(sums, a, b, format_of<T>);
}

template <bool Transpose>
void load_four_blocks(u32* blocks, const void* row, int offset = 0) {
  emulator::load_matrices(blocks, static_cast<const char*>(row) + offset, Transpose);
}

#if FUSEFIELD_ARCH >= 90
inline void store_four_blocks(void* row, const u32* blocks) {
  emulator::store_matrices(row, blocks);
}
#endif

}  // namespace fusefield
