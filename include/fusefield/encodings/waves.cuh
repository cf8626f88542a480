// Sines and cosines of many turns. The CPU back end compiles this file too.
#pragma once

#include "fusefield/ptx/math.cuh"

namespace fusefield {

// Whole turns come off exactly, so high frequencies are as accurate as low ones. The derivatives
// are by what turns the angle at `speed`, and by default by `turns`.
DEVICE Taylor wave(float turns, bool is_cosine, float speed = 2 * pi) {
  const float angle = 2 * pi * (turns - rintf(turns));
  const float complement = pi / 2 - fabsf(angle);
  const float value = fast_sin(is_cosine ? complement : angle);
  return {value, speed * fast_sin(is_cosine ? -angle : complement), -speed * value * speed};
}

// frequency * x without its whole turns, which would cost it digits.
DEVICE float part_of_a_turn(float frequency, float x) {
  return fmaf(frequency, x, -rintf(frequency * x));
}

}  // namespace fusefield
