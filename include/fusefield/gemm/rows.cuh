// How many rows of a batch the matrix products work on.
#pragma once

#include "fusefield/common.cuh"

namespace fusefield {

constexpr int tile_height = 128;

// The TMA cannot know a count that is on the GPU, so products go on to the end of its last tile.
// The rows in between have zeros as inputs and as deltas.
template <typename Count>
DEVICE int rows_of_products(const Count& n_samples) {
  if constexpr (is_same<Count, i64>) {
    return n_samples;
  } else {
    return lesser<int>(ceil_div<int>(n_samples, tile_height) * tile_height, n_samples.most);
  }
}

}  // namespace fusefield
