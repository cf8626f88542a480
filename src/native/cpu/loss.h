// The losses, by the GPU's own code.
#pragma once

#include <string>

#include "prelude.h"

namespace fusefield::cpu {

// Rows of predictions and what they are compared with.
struct LossRows {
  const float *predictions, *targets;
  const float* pdf;  // may be null
  int n_rows, width;
  float weight;  // of each element in the mean
};

// Writes the gradient of these rows' share of the loss, and returns that share.
using LossFunction = double (*)(const LossRows& rows, float* gradient);

LossFunction loss_named(const std::string& name);

}  // namespace fusefield::cpu
