#pragma once

#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// A report counts its copies, so that a wait which would never end, or end early, traps.
inline void prepare_for_bulk_copies(u64* report) { *report = 0; }

inline void start_bulk_copy(void* shared, const void* global, u32 n_bytes, u64* report) {
  for (u32 i = 0; i < n_bytes; i += 16) {
    emulator::start_copy(static_cast<char*>(shared) + i, static_cast<const char*>(global) + i);
  }
  emulator::commit_copies();
  ++*report;
}

inline void prefetch_in_bulk(const void* global, u32 n_bytes) {
  if (reinterpret_cast<u64>(global) % 16 || n_bytes % 16) __builtin_trap();
}

inline void wait_for_bulk_copy(u64* report, u32 parity) {
  if (*report % 2 == parity) __builtin_trap();
  emulator::wait_for_copies(0);
  emulator::fence_async_proxy();  // wgmma sees a bulk copy without one
}

}  // namespace fusefield
