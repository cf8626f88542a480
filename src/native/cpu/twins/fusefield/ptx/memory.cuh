#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

template <typename T, int N>
DEVICE void store_in_one_piece(T* to, const Vector<T, N>& vector) {
  store_vector(to, vector);
}

DEVICE void prefetch_to_l2(const void* address) { __builtin_prefetch(address); }

}  // namespace fusefield
