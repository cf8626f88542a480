// A sequence of launches, prepared once and then issued in one call.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gpu.h"

namespace fusefield {

constexpr size_t max_argument_bytes = 4096;  // CUDA's limit on a kernel's parameters
constexpr size_t max_values = 256;

struct Launch {
  std::shared_ptr<Kernel> kernel;
  std::pair<unsigned, unsigned> blocks;
  unsigned threads;
  unsigned shared_bytes;
  std::string arguments;  // the bytes of the kernel's Args
  // (position, index): each run adds its index-th value to the 64 bits at that position.
  std::vector<std::pair<size_t, size_t>> slots;
  // The kernel may start before its predecessor ends, and must wait for it itself.
  bool starts_early;
  // The arguments begin with this many tensor maps, each given as a MatrixBoxes.
  size_t n_tensor_maps;
};

// Immutable, so any number of threads may run it at once.
class Plan {
 public:
  Plan(std::shared_ptr<Gpu> gpu, std::vector<Launch> launches);

  size_t n_values() const { return n_values_; }

  void run(Handle stream, const uint64_t* values) const;

 private:
  const std::shared_ptr<Gpu> gpu_;
  const std::vector<Launch> launches_;

  size_t n_values_ = 0;
};

}  // namespace fusefield
