// The losses, one element at a time. Denominators of the relative ones are held constant.
#pragma once

#include "fusefield/ptx/math.cuh"

namespace fusefield {

// Divided by the sample's density, but not yet by the number of elements.
struct LossTerm {
  float value, gradient;
};

// With six or more outputs, the second three are added to the first three.
DEVICE float luminance_weight(int channel, int n_outputs) {
  if (channel >= (n_outputs >= 6 ? 6 : 3)) return 0.f;
  const int colour = channel >= 3 ? channel - 3 : channel;
  return colour == 0 ? 0.299f : colour == 1 ? 0.587f : 0.114f;
}

constexpr float relative_loss_floor = 0.01f;

DEVICE LossTerm squared_error(float error, float denominator) {
  const float weighted = error * fast_reciprocal(denominator);
  return {error * weighted, 2.f * weighted};
}

// `0 * error` passes NaN and infinity on to the gradient, where overflow checks look for them.
DEVICE LossTerm absolute_error(float error, float denominator) {
  const float slope = copysignf(1.f, error) * fast_reciprocal(denominator);
  return {error * slope, slope + 0.f * error};
}

struct L2Loss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    return squared_error(prediction - target, pdf);
  }
};

struct RelativeL2Loss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    const float scale = prediction * prediction + relative_loss_floor;
    return squared_error(prediction - target, scale * pdf);
  }
};

struct RelativeL2LuminanceLoss {
  static constexpr bool uses_luminance = true;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float luminance) {
    const float scale = luminance * luminance + relative_loss_floor;
    return squared_error(prediction - target, scale * pdf);
  }
};

struct L1Loss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    return absolute_error(prediction - target, pdf);
  }
};

struct RelativeL1Loss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    return absolute_error(prediction - target, (fabsf(prediction) + relative_loss_floor) * pdf);
  }
};

struct MapeLoss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    return absolute_error(prediction - target, (fabsf(target) + relative_loss_floor) * pdf);
  }
};

struct SmapeLoss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    const float scale = 0.5f * (fabsf(prediction) + fabsf(target)) + relative_loss_floor;
    return absolute_error(prediction - target, scale * pdf);
  }
};

struct CrossEntropyLoss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    const float weight = -target * fast_reciprocal(pdf);
    // fast_log2 has no correct digits near 1, where a trained prediction lies.
    return {weight * logf(prediction), weight * fast_reciprocal(prediction)};
  }
};

struct VarianceLoss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    const float over_prediction = fast_reciprocal(prediction), over_pdf = fast_reciprocal(pdf);
    const float weight = target * target * over_prediction * over_pdf;
    return {weight * (pdf - prediction) * over_pdf, -weight * over_prediction};
  }
};

// L2 up to an error of 0.1, and its tangent from there on.
struct HuberLoss {
  static constexpr bool uses_luminance = false;
  DEVICE static LossTerm evaluate(float prediction, float target, float pdf, float) {
    const float error = prediction - target, clamped = lesser(0.1f, greater(error, -0.1f));
    const float weighted = clamped * fast_reciprocal(pdf);
    return {weighted * (2.f * error - clamped), 2.f * weighted + 0.f * error};
  }
};

}  // namespace fusefield
