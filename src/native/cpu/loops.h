// Loops that are compiled twice, for AVX2 and for any processor, and chosen at run time.
//
// The build never fuses a product and a sum by itself, so both versions give the same bits.
#pragma once

#include <atomic>

namespace fusefield::cpu {

template <typename Body>
__attribute__((flatten, noinline)) void run_portable(Body body) {
  body();
}

#ifdef __x86_64__

inline bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

// Only what is inlined here gets AVX2 instructions, so no other caller can run into them.
template <typename Body>
__attribute__((flatten, target("avx2,fma"))) void run_with_avx2(Body body) {
  body();
}

#else

inline bool has_avx2() { return false; }

template <typename Body>
void run_with_avx2(Body) {}

#endif

inline std::atomic<bool> uses_avx2{has_avx2()};

// `body` should capture by value: a store in a loop might change what a reference refers to.
template <typename Body>
void vectorised(const Body& body) {
  uses_avx2.load(std::memory_order_relaxed) ? run_with_avx2(body) : run_portable(body);
}

// Calls body(i) for each i below n. No call may depend on another's stores.
template <typename Index, typename Body>
void for_each_lane(Index n, const Body& body) {
  vectorised([=] {
#pragma omp simd
    for (Index i = 0; i < n; ++i) body(i);
  });
}

}  // namespace fusefield::cpu
