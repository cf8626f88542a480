// Hopper's copies of many bytes by one thread. Each reports to a word of shared memory, whose phase
// then flips.
#pragma once

#include "fusefield/ptx/memory.cuh"

#if FUSEFIELD_ARCH == 90

namespace fusefield {

DEVICE void prepare_for_bulk_copies(u64* report) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(report)) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Addresses and size are multiples of 16.
DEVICE void start_bulk_copy(void* shared, const void* global, u32 n_bytes, u64* report) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(n_bytes), "r"(shared_address(report))
      : "memory");
}

// Into the L2 cache, with no report. Address and size are multiples of 16.
DEVICE void prefetch_in_bulk(const void* global, u32 n_bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(n_bytes));
}

// `parity` is that of the number of earlier copies that reported there.
DEVICE void wait_for_bulk_copy(u64* report, u32 parity) {
  u32 is_done;
  do {
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p;}"
        : "=r"(is_done)
        : "r"(shared_address(report)), "r"(parity)
        : "memory");
  } while (!is_done);
}

}  // namespace fusefield

#endif
