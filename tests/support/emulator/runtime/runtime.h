// What the parts of the runtime share.
#pragma once

#include <cstddef>
#include <deque>
#include <vector>

#include "emulator.h"

namespace emulator {

constexpr int max_threads = 1024;
constexpr int max_warps = max_threads / 32;
constexpr unsigned char poison = 0xff;  // NaN in every floating-point type

// `n_bytes` of address space, which fault until `unprotect` opens a part of them.
char* reserve(size_t n_bytes);
void unprotect(char* begin, size_t n_bytes);

void run_grid(void (*kernel)(const void*), const void* arguments);
// Calls `action` once, when every running lane of this warp has stopped.
void after_warp_turn(void (*action)());

void allocate_shared(unsigned n_bytes);
void poison_shared();
void check_shared_margins();
bool is_near_shared(const void* address);
unsigned shared_size();
// Fails unless these are 16 aligned bytes of shared memory.
void require_shared_row(const void* row, const char* instruction);

void forget_copies();
void forget_wgmmas();

// Asynchronous operations, which take effect as late as they may: at the wait for their group.
template <typename Operation>
struct AsyncQueue {
  std::vector<Operation> open;
  std::deque<std::vector<Operation>> committed;

  void commit() { committed.emplace_back().swap(open); }

  void wait(size_t n_pending) {
    for (; committed.size() > n_pending; committed.pop_front()) {
      for (Operation& operation : committed.front()) operation.complete();
    }
  }

  void clear() {
    open.clear();
    committed.clear();
  }
};

// One lane's operands of an instruction that needs the whole warp.
template <typename Operands>
Operands& of_lane(void* const* operands, int lane) {
  if (!operands[lane]) fail("lane %d exited before a matrix instruction", lane);
  return *static_cast<Operands*>(operands[lane]);
}

}  // namespace emulator
