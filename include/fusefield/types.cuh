// The few types and compile-time tools that stand in for the standard library.
#pragma once

#define DEVICE __device__ __forceinline__

namespace fusefield {

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// Storage only: all arithmetic is in float32 or on tensor cores.
struct half {
  u16 bits;
};

struct bfloat16 {
  u16 bits;
};

struct float8 {
  unsigned char bits;  // e4m3
};

struct alignas(8) Pair {
  float x, y;
};

constexpr float pi = 3.14159265358979323846f;

// A function's value and two derivatives at one point. The compiler drops what goes unused.
struct Taylor {
  float value, slope, curvature;
};

template <typename A, typename B>
constexpr bool is_same = false;
template <typename A>
constexpr bool is_same<A, A> = true;

template <typename T>
__device__ constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
__device__ constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
__device__ constexpr T ceil_div(T numerator, T denominator) {
  return (numerator + denominator - 1) / denominator;
}

// How many samples a launch takes. Only a count on the device can be zero.
#ifdef FUSEFIELD_DEVICE_COUNT
struct SampleCount {
  const i64* of_batch;
  i64 first, most;  // the launch's chunk of the batch

  DEVICE operator int() const { return lesser(greater(*of_batch, first) - first, most); }
};
constexpr bool counts_on_device = true;
#else
using SampleCount = i64;
constexpr bool counts_on_device = false;
#endif

// What threads beyond the end of `n` samples read instead of their own.
DEVICE int last_of(int n) { return counts_on_device ? greater(n - 1, 0) : n - 1; }

// N values, aligned as well as their size allows, so that they move in few wide accesses.
template <typename T, int N>
struct alignas(lesser<int>(16, (N * sizeof(T)) & -(N * sizeof(T)))) Vector {
  T values[N];
  DEVICE T& operator[](int i) { return values[i]; }
  DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int N, typename T>
DEVICE Vector<T, N> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T, N>*>(from);
}

template <int N, typename T>
DEVICE void store_vector(T* to, const Vector<T, N>& vector) {
  *reinterpret_cast<Vector<T, N>*>(to) = vector;
}

// Carries a compile-time integer into a generic lambda.
template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<i>) for each i in [Begin, End).
template <int End, int Begin = 0, typename Body>
DEVICE void static_for(Body&& body) {
  if constexpr (Begin < End) {
    body(Constant<Begin>{});
    static_for<End, Begin + 1>(body);
  }
}

}  // namespace fusefield
