// Shared memory, asynchronous copies into it, and cache hints.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

// The block's dynamic shared memory, the only kind that our kernels use.
template <typename T>
DEVICE T* shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The same pointer, of which the compiler then knows nothing. Constants added to it go into the
// accesses themselves, where it would otherwise spend instructions on mixing them with its parts.
DEVICE char* as_base_address(char* shared) {
  u32 address = shared_address(shared);
  asm("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

DEVICE void start_copy_of_16_bytes(void* shared, const void* global) {
#if FUSEFIELD_ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  store_vector(static_cast<u32*>(shared), load_vector<4>(static_cast<const u32*>(global)));
#endif
}

// Closes this thread's current group of copies.
DEVICE void commit_copies() {
#if FUSEFIELD_ARCH >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest `Pending`.
template <int Pending>
DEVICE void wait_for_copies() {
#if FUSEFIELD_ARCH >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// store_vector to global memory. The compiler splits a plain one whose values come from branches.
template <typename T, int N>
DEVICE void store_in_one_piece(T* global, const Vector<T, N>& vector) {
  if constexpr (sizeof(vector) == 16 || sizeof(vector) == 8) {
    u32 words[sizeof(vector) / 4];
    memcpy(words, &vector, sizeof(vector));
    if constexpr (sizeof(vector) == 16) {
      asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(global), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    } else {
      asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(global), "r"(words[0]), "r"(words[1])
                   : "memory");
    }
  } else {
    store_vector(global, vector);
  }
}

DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace fusefield
