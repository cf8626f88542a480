// Scans along rays, and marching through occupancy grids. reference/rays.py defines both.
#pragma once

#include <array>

#include "prelude.h"

namespace fusefield::cpu {

// `factors` may be null.
void recurrence(const float* terms, const float* factors, const bool* is_first, i64 n,
                bool backwards, float* results, float* before);

struct March {
  const float *origins, *directions;
  const bool* binaries;
  const float* boxes;
  std::array<int, 4> shape;  // of `binaries`: levels, x, y and z
  const double* starts;
  double step_size, cone_angle;
  const i64* n_steps;
  i64 n_rays;
  int n_threads;

  // Also notes how many steps come before each ray's first sample, so that `write` can skip them.
  void count(i64 limit, i64* counts, i64* n_skipped) const;
  void write(const i64* counts, const i64* n_skipped, const i64* places, float* t_starts,
             float* t_ends) const;
};

}  // namespace fusefield::cpu
