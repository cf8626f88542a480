#include "driver.h"

#include "system.h"

namespace fusefield {

Driver::Driver(const std::string& library) {
  void* opened = os::open_library(library);
  if (!opened) throw KernelError("cannot open the NVIDIA driver: " + os::why_not_opened(library));
#define BIND(name) \
  if (!os::find(opened, #name, name) && !lacking_) lacking_ = #name
  BIND(cuInit);
  BIND(cuGetErrorName);
  BIND(cuGetErrorString);
  BIND(cuDeviceGet);
  BIND(cuDeviceGetAttribute);
  BIND(cuDevicePrimaryCtxRetain);
  BIND(cuCtxGetCurrent);
  BIND(cuCtxSetCurrent);
  require_all();
  // A GPU that is too old for the kernels may have a driver without these, and needs none.
  BIND(cuModuleLoadData);
  BIND(cuModuleGetFunction);
  BIND(cuFuncGetAttribute);
  BIND(cuFuncSetAttribute);
  BIND(cuLaunchKernelEx);
  BIND(cuTensorMapEncodeTiled);
#undef BIND
  check(cuInit(0), "start", "the NVIDIA driver");
}

void Driver::require_all() const {
  if (!lacking_) return;
  throw KernelError(std::string("the NVIDIA driver lacks ") + lacking_ +
                    ": install one that supports CUDA 12 or newer");
}

void Driver::check(Result result, const char* action, const std::string& subject) const {
  if (result == 0) return;
  const char* name = nullptr;
  const char* text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  throw KernelError(std::string("cannot ") + action + " " + subject + ": " +
                    (text ? text : "unknown error") + " (" +
                    (name ? name : std::to_string(result)) + ")");
}

}  // namespace fusefield
