#include "plan.h"

#include <algorithm>
#include <cstring>

#include "tensor_map.h"

namespace fusefield {

Plan::Plan(std::shared_ptr<Gpu> gpu, std::vector<Launch> launches)
    : gpu_(std::move(gpu)), launches_(std::move(launches)) {
  for (const Launch& launch : launches_) {
    const std::string& name = launch.kernel->name;
    if (launch.arguments.size() > max_argument_bytes) {
      throw KernelError("kernel " + name + " has " + std::to_string(launch.arguments.size()) +
                        " bytes of arguments, but at most " + std::to_string(max_argument_bytes) +
                        " fit");
    }
    for (const auto& [position, index] : launch.slots) {
      if (index >= max_values || position + sizeof(uint64_t) > launch.arguments.size()) {
        throw KernelError("slot " + std::to_string(index) + " of " + name + " is out of range");
      }
      n_values_ = std::max(n_values_, index + 1);
    }
    if (launch.n_tensor_maps > launch.arguments.size() / tensor_map_bytes) {
      throw KernelError("the tensor maps of " + name + " are out of range");
    }
    launch.kernel->allow_shared_bytes(launch.shared_bytes);
  }
}

void Plan::run(Handle stream, const uint64_t* values) const {
  const Driver& driver = gpu_->driver;
  const CurrentContext current(*gpu_);
  LaunchAttribute overlap{programmatic_stream_serialization, {1}};
  alignas(64) char arguments[max_argument_bytes];
  // Our kernels take one struct. A user's takes up to 64 parameters, in 8 bytes each.
  void* parameters[64];
  for (size_t i = 0; i < std::size(parameters); ++i) parameters[i] = arguments + 8 * i;
  for (const Launch& launch : launches_) {
    std::memcpy(arguments, launch.arguments.data(), launch.arguments.size());
    for (const auto& [position, index] : launch.slots) {
      uint64_t value;
      std::memcpy(&value, arguments + position, sizeof value);
      value += values[index];
      std::memcpy(arguments + position, &value, sizeof value);
    }
    for (size_t i = 0; i < launch.n_tensor_maps; ++i) {
      driver.check(encode_tensor_map(driver, arguments + i * tensor_map_bytes),
                   "describe a matrix to kernel", launch.kernel->name);
    }
    const LaunchConfig config{{launch.blocks.first, launch.blocks.second, 1},
                              {launch.threads, 1, 1},
                              launch.shared_bytes,
                              stream,
                              launch.starts_early ? &overlap : nullptr,
                              launch.starts_early ? 1u : 0u};
    driver.check(driver.cuLaunchKernelEx(&config, launch.kernel->function, parameters, nullptr),
                 "launch kernel", launch.kernel->name);
  }
}

}  // namespace fusefield
