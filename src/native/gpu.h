// One GPU, in the primary context that PyTorch uses too, and the kernels loaded into it.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "driver.h"

namespace fusefield {

struct Gpu {
  Gpu(const std::string& driver_library, int index);

  int attribute(DeviceAttribute which) const;

  const Driver driver;
  const std::string name;
  int device = 0;
  Handle context = nullptr;
};

// Makes a GPU's context current for a scope. The caller may be on another GPU, or on a thread
// that has used none.
class CurrentContext {
 public:
  explicit CurrentContext(const Gpu& gpu);
  CurrentContext(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  const Gpu& gpu_;
  Handle previous_ = nullptr;
};

// Never unloaded, because a queued launch or a captured graph may outlive this object.
class Kernel {
 public:
  Kernel(std::shared_ptr<Gpu> gpu, const std::string& cubin, std::string name);

  void allow_shared_bytes(unsigned n_bytes);

  const std::shared_ptr<Gpu> gpu;
  const std::string name;
  Handle function = nullptr;

 private:
  std::mutex mutex_;
  int static_shared_bytes_ = 0;
  unsigned allowed_shared_bytes_ = 0;  // of dynamic shared memory
};

}  // namespace fusefield
