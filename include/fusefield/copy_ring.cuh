// Streams contiguous pieces of global memory through shared memory: by TMA on Hopper.
#pragma once

#include "fusefield/networks/tiles.cuh"
#include "fusefield/ptx/bulk_copy.cuh"

namespace fusefield {

// Copies that go round `Slots` places at the start of shared memory, and end in the order in which
// they began. All threads call these functions, and a barrier must follow a wait.
template <int Slots, int SlotBytes>
class CopyRing {
 public:
  static constexpr int bytes = Slots * SlotBytes + 128;

  // The place to be filled next, which is the one that was filled longest ago.
  DEVICE char* next() const { return shared_memory<char>() + slot_ * SlotBytes; }

  // The oldest piece, once it has arrived. All slots but one must have been started before the
  // first call, and each call starts one more.
  template <typename StartNext>
  DEVICE char* acquire(StartNext start_next) {
    if constexpr (Slots == 1) {
      __syncthreads();
      start_next();
    }
    wait_for_oldest<greater(Slots - 2, 0)>();
    publish_operands();
    __syncthreads();
    if constexpr (Slots > 1) start_next();
    return next();
  }

  // For those who fill the next place by themselves.
  DEVICE void advance() { slot_ = slot_ + 1 < Slots ? slot_ + 1 : 0; }

  DEVICE void finish() {
    for (int i = 0; i < Slots - 1; ++i) wait_for_oldest<0>();
  }

#if FUSEFIELD_ARCH == 90
  DEVICE CopyRing() {
    for (int i = 0; i < Slots && threadIdx.x == 0; ++i) prepare_for_bulk_copies(reports() + i);
  }

  DEVICE void start(const char* from, int n_bytes) {
    if (threadIdx.x == 0) start_bulk_copy(next(), from, n_bytes, reports() + slot_);
    advance();
  }

  template <int Pending>
  DEVICE void wait_for_oldest() {
    if (threadIdx.x == 0) wait_for_bulk_copy(reports() + n_ended_ % Slots, n_ended_ / Slots);
    n_ended_ = n_ended_ + 1 < 2 * Slots ? n_ended_ + 1 : 0;
  }
#else
  DEVICE void start(const char* from, int n_bytes) {
    for (int i = 16 * threadIdx.x; i < n_bytes; i += 16 * blockDim.x) {
      start_copy_of_16_bytes(next() + i, from + i);
    }
    commit_copies();
    advance();
  }

  template <int Pending>
  DEVICE void wait_for_oldest() {
    wait_for_copies<Pending>();
  }
#endif

 private:
  DEVICE static u64* reports() { return shared_memory<u64>() + Slots * SlotBytes / 8; }

  u32 slot_ = 0, n_ended_ = 0;
};

}  // namespace fusefield
