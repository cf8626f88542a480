// A model's passes. Grids go over the whole batch; all else goes through one tile at a time.
//
// Sums over the batch are split by its size alone and added in a fixed order, so the number of
// threads changes no bit. Several threads may use one model at once.
#pragma once

#include <optional>

#include "adam.h"
#include "encodings.h"
#include "grids.h"
#include "loss.h"
#include "network.h"

namespace fusefield::cpu {

struct Targets {
  LossFunction loss;
  const float* values;
  const float* pdf;     // may be null
  i64 n_batch_samples;  // of all chunks together
};

// What a forward pass leaves for a backward pass, in room for whole blocks of samples.
struct Kept {
  float* features;     // null if no backward pass follows
  float* activations;  // null if it is to compute them again
};

// A later chunk of a batch adds to `dL_dparams`. Gradients that are null are not computed.
struct Model {
  int n_inputs, n_outputs, n_planes;
  Node encoding;
  std::vector<Grid> grids;
  std::optional<Network> network;

  void forward(const Batch& batch, Kept kept, float* outputs) const;

  void backward(const Batch& batch, Kept kept, const float* upstream, float* dL_dx,
                float* dL_dparams) const;

  // Returns this chunk's share of the loss.
  double find_gradient(const Batch& batch, const Targets& targets, float* dL_dparams) const;

  // Returns the loss, and whether it and the gradient were finite. If not, nothing has changed.
  std::pair<double, bool> train(const Batch& batch, const Targets& targets,
                                const AdamStep& adam) const;
};

}  // namespace fusefield::cpu
