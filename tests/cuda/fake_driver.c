// Stands in for NVIDIA's driver, and writes what it is asked to do into `calls`, a line for each.
// Where cuda.h is installed it is used, which holds the launcher's declarations to NVIDIA's.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#if __has_include(<cuda.h>)
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute;
typedef int CUtensorMapDataType, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
    CUtensorMapFloatOOBfill;
typedef void CUtensorMap, *CUcontext, *CUmodule, *CUfunction;
enum {
  CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1,
  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
};
typedef struct {
  int id, padding;
  struct {
    int programmaticStreamSerializationAllowed;
  } value;
} CUlaunchAttribute;
typedef struct {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void* hStream;
  CUlaunchAttribute* attrs;
  unsigned numAttrs;
} CUlaunchConfig;
#endif

#ifndef RELEASE
#define RELEASE 12040
#endif

// Set by tests.
int capability = 90, shared_bytes = 227 * 1024, static_shared_bytes, load_result, launch_result;

char calls[1 << 20];
static int n_written;
static __thread CUcontext current;

#define RECORD(...)                                                               \
  do {                                                                            \
    char line[256];                                                               \
    const int n = snprintf(line, sizeof line, __VA_ARGS__);                       \
    memcpy(calls + __atomic_fetch_add(&n_written, n, __ATOMIC_RELAXED), line, n); \
  } while (0)

CUresult cuInit(unsigned flags) { return 0; }

CUresult cuDriverGetVersion(int* version) {
  *version = RELEASE;
  return 0;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name = "CUDA_ERROR_FAKE";
  return 0;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = "the driver's words";
  return 0;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 100 + ordinal;
  return ordinal > 1;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT       ? 132
           : attribute == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE            ? (device - 99) << 20
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? capability % 10
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_bytes
                                                                                : -1;
  return *value < 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)(intptr_t)device;
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return 0;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return 0;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  RECORD("load context=%lld image=%.3s\n", (long long)current, (const char*)image + 1);
  return load_result;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)strdup(name);
  return 0;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = static_shared_bytes;
  return attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  RECORD("allow context=%lld shared=%d\n", (long long)current, value);
  return attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
         static_shared_bytes + value > shared_bytes;
}

#if RELEASE >= 12000

// The map is the address and the number of rows, both negated.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, uint32_t rank,
                                void* address, const uint64_t* shape, const uint64_t* strides,
                                const uint32_t* box, const uint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  RECORD("map type=%d shape=%lld,%lld stride=%lld box=%u,%u\n", type, (long long)shape[0],
         (long long)shape[1], (long long)strides[0], box[0], box[1]);
  const long long words[] = {-(long long)address, -(long long)shape[1]};
  memcpy(map, words, sizeof words);
  return (uintptr_t)map % 64 || (uintptr_t)address % 16;
}

// Every kernel is taken to have two 64-bit arguments.
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters,
                          void** extra) {
  const long long* arguments = parameters[0];
  const int overlap = c->numAttrs == 1 &&
                      c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                      c->attrs->value.programmaticStreamSerializationAllowed == 1;
  RECORD(
      "launch kernel=%s context=%lld stream=%lld blocks=%u,%u,%u threads=%u,%u,%u shared=%u "
      "overlap=%d arguments=%lld,%lld\n",
      (char*)function, (long long)current, (long long)c->hStream, c->gridDimX, c->gridDimY,
      c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, overlap,
      arguments[0], arguments[1]);
  return launch_result;
}

#endif
