// What every kernel needs: fixed-width types, small vectors and the entry point.
// There is no standard library and no CUDA header here, so NVRTC alone compiles it all.
//
// FUSEFIELD_ARCH is the compute capability whose instructions may be used. It can be lower than
// the GPU's own, which is how one GPU tests the code of older ones.
#pragma once

#include "fusefield/ptx/convert.cuh"
#include "fusefield/ptx/opaque.cuh"
#include "fusefield/ptx/sync.cuh"
#include "fusefield/types.cuh"

// Holds a member of a kernel's `Args` to the place where the launcher writes it.
#define FUSEFIELD_MEMBER(member, place) \
  static_assert(FUSEFIELD_OFFSET(Kernel::Args, member) == place, "the launch misplaces " #member);
#if defined(__CUDACC_RTC__) && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 1304
#define FUSEFIELD_OFFSET(Struct, member) __INTADDR__(&((Struct*)0)->member)
#else
#define FUSEFIELD_OFFSET(Struct, member) __builtin_offsetof(Struct, member)
#endif

// A kernel is a struct with `Args`, `static void run(const Args&)` and `min_blocks`, the number of
// blocks that must fit on a multiprocessor.
#define FUSEFIELD_ENTRY(name, Kernel, threads, argument_bytes)                     \
  static_assert(sizeof(Kernel::Args) == argument_bytes, "Args and launch differ"); \
  extern "C" __global__ void __launch_bounds__(threads, Kernel::min_blocks)        \
      name(const __grid_constant__ Kernel::Args args) {                            \
    fusefield::wait_for_previous_kernel();                                         \
    Kernel::run(args);                                                             \
  }

namespace fusefield {

constexpr u32 all_lanes = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % 32; }

DEVICE i64 global_thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// The last of `jobs` whose `first_block` is not past `block`.
template <typename Job, int N>
DEVICE const Job& job_of_block(const Job (&jobs)[N], u32 block = blockIdx.x) {
  int index = 0;
#pragma unroll
  for (int j = 1; j < N; ++j) index += jobs[j].first_block <= block;
  return jobs[index];
}

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(all_lanes, value, step);
  return value;
}

// The largest of all threads' values. `scratch` has a word per warp. Includes one barrier.
DEVICE u32 block_max(u32 value, u32* scratch) {
  value = warp_max(value);
  if (lane_index() == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(lane_index() < blockDim.x / 32 ? scratch[lane_index()] : 0);
}

// Calls use(i, load(i)) for i from `first` to below `end`, with several loads under way at once.
// A loop that is merely unrolled waits for each load before it tests the next index.
template <int InFlight, typename Load, typename Use>
DEVICE void for_each_loaded(int first, int end, int step, Load load, Use use) {
#pragma unroll 1
  for (; first + (InFlight - 1) * step < end; first += InFlight * step) {
    decltype(load(0)) loaded[InFlight];
#pragma unroll
    for (int k = 0; k < InFlight; ++k) loaded[k] = load(first + k * step);
#pragma unroll
    for (int k = 0; k < InFlight; ++k) use(first + k * step, loaded[k]);
  }
  // Guarding each load instead would cost short loops more than it saves.
  if constexpr (InFlight > 1) for_each_loaded<InFlight / 2>(first, end, step, load, use);
}

// Row i of a matrix that starts on 16 bytes. Known alignment lets the compiler widen accesses.
template <int Width, typename T>
DEVICE T* row_of(T* matrix, i64 i) {
  constexpr int alignment = alignof(Vector<T, Width>);
  return static_cast<T*>(__builtin_assume_aligned(matrix + i * Width, alignment));
}

// For exponents from -126 to 127; zero below that.
DEVICE float power_of_two(int exponent) { return __int_as_float(greater(exponent + 127, 0) << 23); }

// Ordered like the magnitudes, with Inf and NaN above all others.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

constexpr int non_finite_exponent = 128;

// floor(log2(magnitude)), but no less than -100, so that scales derived from it stay in range.
DEVICE int exponent_of(u32 magnitude) { return greater(int(magnitude >> 23) - 127, -100); }

DEVICE float to_float(float value) { return value; }

DEVICE float to_float(half value) { return unpack<half>(value.bits).x; }

DEVICE float to_float(bfloat16 value) { return unpack<bfloat16>(value.bits).x; }

template <typename T>
DEVICE T from_float(float value) {
  if constexpr (is_same<T, float>) {
    return value;
  } else {
    return T{u16(pack<T>(value, 0.f))};
  }
}

template <typename T>
DEVICE float round_to(float value) {
  return to_float(from_float<T>(value));
}

// Converts in pairs where it can, which takes half the instructions.
template <typename T, int N>
DEVICE Vector<T, N> narrow(const Vector<float, N>& values) {
  Vector<T, N> result;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Vector<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    memcpy(&result, &pairs, sizeof(result));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = from_float<T>(values[i]);
  }
  return result;
}

template <typename T, int N>
DEVICE Vector<float, N> widen(const Vector<T, N>& values) {
  Vector<float, N> result;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Vector<u32, N / 2> pairs;
    memcpy(&pairs, &values, sizeof(pairs));
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const Pair pair = unpack<T>(pairs[i]);
      result[2 * i] = pair.x;
      result[2 * i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = to_float(values[i]);
  }
  return result;
}

}  // namespace fusefield
