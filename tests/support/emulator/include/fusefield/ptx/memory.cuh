#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

template <typename T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::shared_base());
}

inline u32 shared_address(const void* pointer) { return emulator::shared_offset(pointer); }

inline char* as_base_address(char* shared) { return shared; }

inline void start_copy_of_16_bytes(void* shared, const void* global) {
  emulator::start_copy(shared, global);
  if (FUSEFIELD_ARCH < 80) {
    emulator::commit_copies();
    emulator::wait_for_copies(0);
  }
}

inline void commit_copies() { emulator::commit_copies(); }

template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

template <typename T, int N>
void store_in_one_piece(T* global, const Vector<T, N>& vector) {
  store_vector(global, vector);
}

inline void prefetch_to_l2(const void*) {}

}  // namespace fusefield
