#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>

namespace fusefield::cpu {

// The value that a name from a spec stands for.
template <typename T>
T named(const std::string& name, std::initializer_list<std::pair<const char*, T>> choices) {
  for (const auto& [known, value] : choices) {
    if (name == known) return value;
  }
  throw std::invalid_argument("the CPU back end has no " + name);
}

}  // namespace fusefield::cpu
