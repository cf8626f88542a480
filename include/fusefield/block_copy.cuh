// Copies of contiguous bytes into shared memory, by all `Threads` threads of a block. Their sizes
// are bounded when compiling, so no loop is left at run time.
#pragma once

#include "fusefield/networks/tiles.cuh"

namespace fusefield {

// Before Ampere a copy passes through registers, and its thread waits for it.
constexpr bool copies_in_background = FUSEFIELD_ARCH >= 80;

// `fetch` names the source, and `put` the destination. The wait is short if work comes in between.
template <int Threads, int MaxBytes>
class BlockCopy {
 public:
  DEVICE explicit BlockCopy(int n_bytes = MaxBytes) : n_bytes_(n_bytes) {}

  DEVICE void fetch(const char* global) {
    source_ = global + 16 * threadIdx.x;
    if constexpr (!copies_in_background) {
      for_each_piece([&](int i) {
        pieces_[i] = load_vector<4>(reinterpret_cast<const u32*>(source_ + i * step));
      });
    }
  }

  DEVICE void put(char* shared) {
    char* own = shared + 16 * threadIdx.x;
    for_each_piece([&](int i) {
      if constexpr (copies_in_background) {
        start_copy_of_16_bytes(own + i * step, source_ + i * step);
      } else {
        store_vector(reinterpret_cast<u32*>(own + i * step), pieces_[i]);
      }
    });
  }

  // Both at once, where registers are short. The cache then gets the `next` source meanwhile.
  DEVICE void start(char* shared, const char* global, const char* next) {
    fetch(global);
    put(shared);
    if constexpr (!copies_in_background) {
      for (int i = 128 * threadIdx.x; i < n_bytes_; i += 128 * Threads) prefetch_to_l2(next + i);
    }
  }

 private:
  static constexpr int step = 16 * Threads, n_pieces = ceil_div(MaxBytes, step);

  template <typename Visit>
  DEVICE void for_each_piece(Visit visit) const {
#pragma unroll
    for (int i = 0; i < n_pieces; ++i) {
      if ((i + 1) * step <= n_bytes_ || i * step + 16 * int(threadIdx.x) < n_bytes_) visit(i);
    }
  }

  const int n_bytes_;
  const char* source_;
  Vector<u32, 4> pieces_[n_pieces] = {};
};

// Waits for the oldest of `Stages` committed groups of copies, and has `start_next` commit another.
template <int Stages, typename StartNext>
DEVICE void await_stage(StartNext start_next) {
  if constexpr (Stages == 1) {
    __syncthreads();
    start_next();
  }
  wait_for_copies<greater(Stages - 2, 0)>();
  publish_operands();
  __syncthreads();
  if constexpr (Stages > 1) start_next();
}

}  // namespace fusefield
