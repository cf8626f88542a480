// The passes of a model's grids over one batch. Each goes a level at a time, so that a table is in
// the cache while it is needed. Features and their gradients lie in planes.
#pragma once

#include <functional>
#include <vector>

#include "cells.h"

namespace fusefield::cpu {

struct Batch {
  const float* x;
  i64 n_samples;
  const float* params;
  int n_threads;
  u32 seed = 0;
  i64 first_sample = 0;  // a batch may be a later chunk of a larger one
};

// Is given the finished gradient of `count` parameters from `first` on, on any thread.
using GradientSink = std::function<void(i64 first, i64 count, const float* gradient)>;

class GridPasses {
 public:
  GridPasses(const std::vector<Grid>& grids, int n_inputs, int n_planes, const Batch& batch);

  void gather(float* features) const;

  // One thread sums each entry's gradient, in an order that only the batch decides.
  void scatter(const float* dL_dfeatures, const GradientSink& sink) const;

  void add_input_gradient(const float* dL_dfeatures, float* dL_dx) const;

 private:
  struct Lookup {
    const Grid& grid;
    const Level& level;
    int first_axis;
  };

  struct Slice {
    const Lookup& lookup;
    u32 first_entry, n_entries;
  };

  void prefetch_table(const Lookup& lookup, i64 n_samples) const;
  int samples_in(i64 block) const;
  Cells cells(const Lookup& lookup, i64 block) const;
  i64 feature_offset(const Lookup& lookup, i64 block) const;

  template <int F>
  void gather_block(const Lookup& lookup, i64 block, float* features) const;
  template <int F, typename Sum>
  void scatter_block(const Slice& slice, i64 block, const float* dL_dfeatures, Sum* sums) const;
  template <typename Sum>
  void scatter_into(const float* dL_dfeatures, const GradientSink& sink) const;
  template <int F>
  void add_input_gradient(const Lookup& lookup, i64 block, const float* dL_dfeatures,
                          float* dL_dx) const;

  const Batch batch_;
  const int n_inputs_, n_planes_, n_axes_;
  const i64 n_blocks_;
  std::vector<Lookup> lookups_;  // the largest tables first, which evens out the threads' shares
  Buffer<float> positions_;      // a plane for each axis of each grid
};

}  // namespace fusefield::cpu
