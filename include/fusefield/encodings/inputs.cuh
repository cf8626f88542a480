// Which of a module's inputs a part of its encoding reads. `at` maps an axis of that part to an
// input, and `axis_of` maps back, to `count` or more if the input is not among them.
#pragma once

#include "fusefield/types.cuh"

namespace fusefield {

template <int First, int Count>
struct InputRange {
  static constexpr int count = Count;

  DEVICE static int at(int axis) { return First + axis; }
  DEVICE static u32 axis_of(int input) { return input - First; }
};

template <int... Inputs>
struct InputList {
  static constexpr int count = sizeof...(Inputs);

  DEVICE static int at(int axis) {
    int k = 0, found = 0;
    ((found = k++ == axis ? Inputs : found), ...);
    return found;
  }

  DEVICE static u32 axis_of(int input) {
    u32 k = 0, found = count;
    ((found = Inputs == input ? k : found, ++k), ...);
    return found;
  }
};

}  // namespace fusefield
