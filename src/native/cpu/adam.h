// One step of Adam, by the GPU's own code, on ranges of parameters.
#pragma once

#include <memory>
#include <vector>

#include "prelude.h"

#include "fusefield/optimizers/adam.cuh"

namespace fusefield::cpu {

std::shared_ptr<const std::vector<float>> tabulate_debiasing(const AdamArgs& args);

struct AdamStep {
  AdamArgs args;
  std::shared_ptr<const std::vector<float>> debiasings;  // by 16-bit count; null with longer ones
  bool is_adabound;
  i64 n_matrix_params;

  // `gradient` belongs to the `count` parameters from `first` on.
  void update(i64 first, i64 count, const float* gradient) const;

  // The same for the first `count` parameters, on several threads.
  void update_leading(i64 count, const float* gradient, int n_threads) const;

  // After all updates.
  void count_step() const { ++*args.n_steps; }
};

}  // namespace fusefield::cpu
