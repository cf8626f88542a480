#include "driver.h"

#include <dlfcn.h>

namespace fusefield {
namespace {

template <typename Function>
void bind(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) {
    throw KernelError(std::string("the NVIDIA driver lacks ") + name +
                      ": install one that supports CUDA 12 or newer");
  }
}

}  // namespace

Driver::Driver(const std::string& library) {
  void* opened = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!opened) throw KernelError(std::string("cannot open the NVIDIA driver: ") + dlerror());
#define BIND(name) bind(opened, #name, name)
  BIND(cuInit);
  BIND(cuGetErrorName);
  BIND(cuGetErrorString);
  BIND(cuDeviceGet);
  BIND(cuDeviceGetAttribute);
  BIND(cuDevicePrimaryCtxRetain);
  BIND(cuCtxGetCurrent);
  BIND(cuCtxSetCurrent);
  BIND(cuModuleLoadData);
  BIND(cuModuleGetFunction);
  BIND(cuFuncSetAttribute);
  BIND(cuLaunchKernelEx);
  BIND(cuTensorMapEncodeTiled);
#undef BIND
  check(cuInit(0), "start", "the NVIDIA driver");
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
