// The types that only matrix products know: 8-bit values, and the integer sums of int8.
#pragma once

#include <cute/numeric/numeric_types.hpp>

#include "fusefield/common.cuh"

namespace fusefield {

using int8 = signed char;

// CuTe's integer atoms take signed sums in unsigned registers.
template <typename T>
using SumOf = cute::conditional_t<is_same<T, int8>, u32, float>;

template <typename Sum, int N>
DEVICE void to_floats(float (&values)[N], const Sum (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = is_same<Sum, u32> ? float(int(sums[i])) : sums[i];
}

// `narrow`, for 8-bit types too. They saturate.
template <typename T, int N>
DEVICE Vector<T, N> to_elements(const Vector<float, N>& values) {
  if constexpr (sizeof(T) > 1) {
    return narrow<T>(values);
  } else if constexpr (N > 2) {
    Vector<T, 2> pairs[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      pairs[i] = to_elements<T>(Vector<float, 2>{values[2 * i], values[2 * i + 1]});
    }
    Vector<T, N> result;
    memcpy(&result, pairs, N);
    return result;
  } else {
    u32 pair;
    if constexpr (is_same<T, float8>) {
      pair = __nv_cvt_float2_to_fp8x2({values[0], values[N - 1]}, __NV_SATFINITE, __NV_E4M3);
    } else {
      // Clamps to 127 either way, then rounds into the low byte of 1.5 * 2^23. A conversion
      // instruction would run at a fraction of the rate of these two.
      const auto round = [](float value) {
        return __float_as_uint(
            fmaf(__saturatef(fmaf(value, 1.f / 254, 0.5f)), 254, 12582912 - 127));
      };
      pair = __byte_perm(round(values[0]), round(values[N - 1]), 0x40);
    }
    Vector<T, N> result;
    memcpy(&result, &pair, N);
    return result;
  }
}

}  // namespace fusefield
