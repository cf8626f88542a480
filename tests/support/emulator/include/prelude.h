// The keywords and built-in functions that NVRTC gives every kernel.
#pragma once

#include "emulator.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

extern "C" {
float fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float), roundf(float);
float sqrtf(float), cbrtf(float), expf(float), exp2f(float), expm1f(float), erff(float);
float logf(float), log2f(float), log10f(float), log1pf(float), powf(float, float);
float sinf(float), cosf(float), tanf(float), tanhf(float), atan2f(float, float);
float fmaf(float, float, float), fminf(float, float), fmaxf(float, float), fmodf(float, float);
float copysignf(float, float), ldexpf(float, int), scalbnf(float, int), frexpf(float, int*);
void sincosf(float, float*, float*);
double fabs(double), floor(double), sqrt(double), exp(double), exp2(double), expm1(double);
double log(double), log2(double), log1p(double), pow(double, double), fma(double, double, double);
int printf(const char*, ...);
void* memcpy(void*, const void*, __SIZE_TYPE__);
}

inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0.f), 1.f); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1.f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

namespace emulator {

// The GPU's conversions saturate, and turn NaN into 0.
template <typename Int>
Int saturate(float whole, Int lowest, Int highest) {
  if (isnan(whole)) return 0;
  return whole <= float(lowest) ? lowest : whole >= float(highest) ? highest : Int(whole);
}

inline int to_int(float whole) { return saturate(whole, -__INT_MAX__ - 1, __INT_MAX__); }
inline unsigned to_uint(float whole) { return saturate(whole, 0u, ~0u); }

template <typename T>
T shuffle_value(unsigned mask, Shuffle mode, T value, int lane, int width) {
  static_assert(sizeof(T) <= 8);
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, mode, bits, lane, width);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// Threads take turns, so a plain update is atomic.
template <typename T>
T exchange(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

}  // namespace emulator

inline int __float2int_rn(float x) { return emulator::to_int(rintf(x)); }
inline int __float2int_rd(float x) { return emulator::to_int(floorf(x)); }
inline int __float2int_ru(float x) { return emulator::to_int(ceilf(x)); }
inline int __float2int_rz(float x) { return emulator::to_int(truncf(x)); }
inline unsigned __float2uint_rn(float x) { return emulator::to_uint(rintf(x)); }
inline unsigned __float2uint_rd(float x) { return emulator::to_uint(floorf(x)); }
inline unsigned __float2uint_rz(float x) { return emulator::to_uint(truncf(x)); }
inline float __int2float_rn(int x) { return float(x); }
inline float __uint2float_rn(unsigned x) { return float(x); }
inline float __ll2float_rn(long long x) { return float(x); }
inline long long __float2ll_rn(float x) {
  if (isnan(x)) return -__LONG_LONG_MAX__ - 1;  // unlike the 32-bit conversions
  return emulator::saturate(rintf(x), -__LONG_LONG_MAX__ - 1, __LONG_LONG_MAX__);
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

// clang-format off
template <typename T> T __ldg(const T* address) { return *address; }
template <typename T> T __ldcg(const T* address) { return *address; }
template <typename T> T atomicExch(T* at, T x) { return emulator::exchange(at, x); }
template <typename T, typename U> T atomicAdd(T* at, U x) { return atomicExch(at, T(*at + T(x))); }
template <typename T> T atomicOr(T* at, T x) { return atomicExch(at, T(*at | x)); }
template <typename T> T atomicMax(T* at, T x) { return atomicExch(at, *at < x ? x : *at); }
template <typename T> T atomicMin(T* at, T x) { return atomicExch(at, *at < x ? *at : x); }
template <typename T> T atomicCAS(T* at, T old, T x) { return atomicExch(at, *at == old ? x : *at); }
inline unsigned atomicInc(unsigned* at, unsigned n) { return atomicExch(at, *at < n ? *at + 1 : 0); }
// clang-format on

inline void __threadfence() {}
inline void __trap() { emulator::fail("trap"); }
inline void __syncthreads() { emulator::meet_block(0, 0, false); }
inline int __syncthreads_count(int vote) { return emulator::meet_block(0, 0, vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::meet_warp(mask, nullptr, nullptr); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

#define EMULATED_SHUFFLE(name, mode)                                                   \
  template <typename T>                                                                \
  T name(unsigned mask, T value, int lane, int width = 32) {                           \
    return emulator::shuffle_value(mask, emulator::Shuffle::mode, value, lane, width); \
  }
EMULATED_SHUFFLE(__shfl_sync, index)
EMULATED_SHUFFLE(__shfl_up_sync, up)
EMULATED_SHUFFLE(__shfl_down_sync, down)
EMULATED_SHUFFLE(__shfl_xor_sync, butterfly)
#undef EMULATED_SHUFFLE
