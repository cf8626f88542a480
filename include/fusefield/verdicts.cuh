// Whether a training step's loss and gradients are all finite, known before any parameter changes.
//
// The network's kernels see the loss, the weight gradients and all that flows on to the tables.
// Each block of the first one clears its own byte, so that this needs no launch of its own.
#pragma once

#include "fusefield/common.cuh"

namespace fusefield {

// What a Trainer knows about its steps.
struct StepStatus {
  i64 was_taken, n_skipped, n_skipped_in_a_row;

  DEVICE void note(bool is_taken) {
    was_taken = is_taken;
    n_skipped_in_a_row = is_taken ? 0 : n_skipped_in_a_row + 1;
    if (!is_taken) ++n_skipped;
  }
};

struct Verdicts {
  static constexpr int n_bytes = 256;  // no less than the first kernel's blocks
  char* bytes;                         // null outside training

  // A barrier must lie between this and `judge`.
  DEVICE void clear() const {
    if (!bytes) return;
    for (int i = blockIdx.x + threadIdx.x * gridDim.x; i < n_bytes; i += blockDim.x * gridDim.x)
      bytes[i] = 0;
  }

  // `magnitude` is a sum of absolute values. The limit keeps sums of such sums finite too.
  DEVICE void judge(float magnitude) const {
    if (bytes && !(magnitude < 0x1p100f)) bytes[blockIdx.x % n_bytes] = 1;
  }

  // A warp's lanes share the bytes out. They can do other work while those arrive.
  struct Share {
    Vector<u32, 2> words;

    DEVICE bool are_all_finite() const { return warp_max(words[0] | words[1]) == 0; }
  };

  DEVICE Share load() const {
    return {load_vector<2>(reinterpret_cast<const u32*>(bytes) + 2 * lane_index())};
  }
};

}  // namespace fusefield
