// Stands in for the little of CuTe and CUDA's headers that our float32 product and int8 results
// use.
#pragma once

#include "fusefield/types.cuh"

namespace cute {

template <bool Condition, typename A, typename B>
struct conditional {
  using type = A;
};
template <typename A, typename B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool Condition, typename A, typename B>
using conditional_t = typename conditional<Condition, A, B>::type;

template <typename T>
struct SM80_CP_ASYNC_CACHEALWAYS_ZFILL {
  static void copy(const T& from, T& to, bool is_inside) { to = is_inside ? from : T{}; }
};
template <typename T>
using SM80_CP_ASYNC_CACHEGLOBAL_ZFILL = SM80_CP_ASYNC_CACHEALWAYS_ZFILL<T>;

}  // namespace cute

// Only named: nothing here converts to float8.
enum { __NV_SATFINITE, __NV_E4M3 };
unsigned __nv_cvt_float2_to_fp8x2(fusefield::Pair, int, int);

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
