#include "gpu.h"

#include <algorithm>

namespace fusefield {

Gpu::Gpu(const std::string& driver_library, int index)
    : driver(driver_library), name("cuda:" + std::to_string(index)) {
  driver.check(driver.cuDeviceGet(&device, index), "find", name);
  driver.check(driver.cuDevicePrimaryCtxRetain(&context, device), "open", name);
}

int Gpu::attribute(DeviceAttribute which) const {
  int value = 0;
  driver.check(driver.cuDeviceGetAttribute(&value, which, device), "query", name);
  return value;
}

CurrentContext::CurrentContext(const Gpu& gpu) : gpu_(gpu) {
  const Driver& driver = gpu.driver;
  driver.check(driver.cuCtxGetCurrent(&previous_), "switch to", gpu.name);
  if (previous_ != gpu.context) {
    driver.check(driver.cuCtxSetCurrent(gpu.context), "switch to", gpu.name);
  }
}

CurrentContext::~CurrentContext() {
  if (previous_ != gpu_.context) gpu_.driver.cuCtxSetCurrent(previous_);
}

Kernel::Kernel(std::shared_ptr<Gpu> owner, const std::string& cubin, std::string entry)
    : gpu(std::move(owner)), name(std::move(entry)) {
  const Driver& driver = gpu->driver;
  driver.require_all();
  const CurrentContext current(*gpu);
  Handle module = nullptr;
  driver.check(driver.cuModuleLoadData(&module, cubin.data()), "load kernel", name);
  driver.check(driver.cuModuleGetFunction(&function, module, name.c_str()), "load kernel", name);
  driver.check(driver.cuFuncGetAttribute(&static_shared_bytes_, static_shared_size_bytes, function),
               "query kernel", name);
  const int without_asking = 48 * 1024;  // static and dynamic shared memory together
  allowed_shared_bytes_ = std::max(without_asking - static_shared_bytes_, 0);
}

void Kernel::allow_shared_bytes(unsigned n_bytes) {
  const std::lock_guard lock(mutex_);
  if (n_bytes <= allowed_shared_bytes_) return;
  const Driver& driver = gpu->driver;
  const CurrentContext current(*gpu);
  driver.check(driver.cuFuncSetAttribute(function, max_dynamic_shared_size_bytes, int(n_bytes)),
               "reserve",
               std::to_string(n_bytes) + " bytes of shared memory for kernel " + name +
                   ", which declares " + std::to_string(static_shared_bytes_) + " more");
  allowed_shared_bytes_ = n_bytes;
}

}  // namespace fusefield
