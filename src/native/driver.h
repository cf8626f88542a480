// The few parts of the CUDA driver API that we use, declared here so that building needs no CUDA.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace fusefield {

// Reaches Python as fusefield.errors.KernelError.
struct KernelError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Result = int;  // zero is success
using Handle = void*;

enum DeviceAttribute : int {
  multiprocessor_count = 16,
  l2_cache_size = 38,
  compute_capability_major = 75,
  compute_capability_minor = 76,
  max_shared_memory_per_block_optin = 97,
};

enum FunctionAttribute : int { static_shared_size_bytes = 1, max_dynamic_shared_size_bytes = 8 };

enum LaunchAttributeId : int { programmatic_stream_serialization = 6 };

struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) int value[16];  // a union of 64 bytes
};

struct LaunchConfig {
  unsigned blocks[3];
  unsigned threads[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned n_attributes;
};

// The driver's entry points. Its library stays open for the life of the process.
struct Driver {
  explicit Driver(const std::string& library);

  // Throws if an entry point is missing. Only loading and launching kernels need all of them.
  void require_all() const;

  // Throws the driver's own words, after "cannot <action> <subject>", unless `result` is success.
  void check(Result result, const char* action, const std::string& subject) const;

  Result (*cuInit)(unsigned flags);
  Result (*cuGetErrorName)(Result, const char** name);
  Result (*cuGetErrorString)(Result, const char** text);
  Result (*cuDeviceGet)(int* device, int ordinal);
  Result (*cuDeviceGetAttribute)(int* value, DeviceAttribute, int device);
  Result (*cuDevicePrimaryCtxRetain)(Handle* context, int device);
  Result (*cuCtxGetCurrent)(Handle* context);
  Result (*cuCtxSetCurrent)(Handle context);
  Result (*cuModuleLoadData)(Handle* module, const void* image);
  Result (*cuModuleGetFunction)(Handle* function, Handle module, const char* name);
  Result (*cuFuncGetAttribute)(int* value, FunctionAttribute, Handle function);
  Result (*cuFuncSetAttribute)(Handle function, FunctionAttribute, int value);
  Result (*cuLaunchKernelEx)(const LaunchConfig*, Handle function, void** parameters, void** extra);
  Result (*cuTensorMapEncodeTiled)(void* map, int element_type, uint32_t rank, void* address,
                                   const uint64_t* shape, const uint64_t* strides,
                                   const uint32_t* box, const uint32_t* element_strides,
                                   int interleave, int swizzle, int l2_promotion, int fill);

 private:
  const char* lacking_ = nullptr;
};

}  // namespace fusefield
