// Stands in for the little of CuTe and CUDA's headers that our portable products and int8 results
// use.
#pragma once

namespace fusefield {
struct Pair;  // types.cuh must not come before device_count.cuh
}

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

struct SM75_8x8x16_S32S8S8S32_TN;

struct SM75_16x8x8_F32F16F16F32_TN {
  static void fma(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned b0,
                  float c0, float c1, float c2, float c3) {
    const unsigned a[4] = {a0, a1}, b[2] = {b0};
    float sums[] = {c0, c1, c2, c3};
    emulator::mma(sums, a, b, emulator::Format::half);
    d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
  }
};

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
