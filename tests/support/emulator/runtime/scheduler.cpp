// Runs blocks one after another, and a block's threads as fibers that switch only where they wait.
//
// The first warp that can run always does, so it gets as far ahead as barriers allow. Odd blocks
// reverse the order of warps and lanes, so a missing barrier shows whichever way the data flows.
#include <setjmp.h>
#include <ucontext.h>

#include <utility>

#include "runtime.h"

Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t stack_bytes = 512 << 10, guard_bytes = 64 << 10;
constexpr int n_barriers = 16;

struct Thread {
  jmp_buf resume;  // unlike swapcontext, _longjmp makes no system call
  bool started;
  unsigned mask;
  Instruction instruction;
  void* operands;
  int n_votes;
};

struct Warp {
  unsigned alive, ready, meeting;  // sets of lanes
};

struct Barrier {
  int n_expected, n_arrived, n_votes;
  unsigned lanes[max_warps];
};

Thread threads[max_threads];
Warp warps[max_warps];
Barrier barriers[n_barriers];
int n_warps, n_alive;
jmp_buf scheduler;
void (*kernel)(const void*);
const void* kernel_arguments;
void (*turn_action)();

unsigned own_lane() { return 1u << threadIdx.x % 32; }

void suspend() {
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

// One fiber serves the same thread of every block.
void fiber() {
  for (;;) {
    kernel(kernel_arguments);
    warps[threadIdx.x / 32].alive &= ~own_lane();
    --n_alive;
    suspend();
  }
}

void start_fiber() {
  static char* const stacks = reserve(max_threads * stack_bytes);
  char* stack = stacks + threadIdx.x * stack_bytes + guard_bytes;
  unprotect(stack, stack_bytes - guard_bytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, stack_bytes - guard_bytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber, 0);
  threads[threadIdx.x].started = true;
  setcontext(&context);
}

void resume(unsigned thread) {
  threadIdx = {thread, 0, 0};
  if (_setjmp(scheduler)) return;
  if (!threads[threadIdx.x].started) start_fiber();
  _longjmp(threads[threadIdx.x].resume, 1);
}

void release_meetings(int w) {
  Warp& warp = warps[w];
  for (unsigned unseen = warp.meeting; unseen;) {
    const int leader = __builtin_ctz(unseen);
    const Thread& first = threads[32 * w + leader];
    void* operands[32] = {};
    unsigned present = 0;
    for (int lane = 0; lane < 32; ++lane) {
      const Thread& other = threads[32 * w + lane];
      if (warp.meeting >> lane & 1 && other.mask == first.mask &&
          other.instruction == first.instruction) {
        present |= 1u << lane;
        operands[lane] = other.operands;
      }
    }
    unseen &= ~present;
    if (present != (first.mask & warp.alive)) continue;
    threadIdx.x = 32 * w + leader;
    if (first.instruction) first.instruction(operands);
    warp.meeting &= ~present;
    warp.ready |= present;
  }
}

void release_barriers() {
  for (Barrier& barrier : barriers) {
    const int n_expected = barrier.n_expected ? barrier.n_expected : n_alive;
    if (!barrier.n_arrived || barrier.n_arrived < n_expected) continue;
    for (unsigned t = 0; t < blockDim.x; ++t) {
      if (barrier.lanes[t / 32] >> t % 32 & 1) threads[t].n_votes = barrier.n_votes;
    }
    for (int w = 0; w < n_warps; ++w) warps[w].ready |= barrier.lanes[w];
    barrier = {};
  }
}

// Runs each ready lane of the first warp that has any. Returns false if there is none.
bool step(bool reversed) {
  for (int i = 0; i < n_warps; ++i) {
    const int w = reversed ? n_warps - 1 - i : i;
    const unsigned ready = warps[w].ready;
    if (!ready) continue;
    warps[w].ready = 0;
    for (int j = 0; j < 32; ++j) {
      const int lane = reversed ? 31 - j : j;
      if (ready >> lane & 1) resume(32 * w + lane);
    }
    if (turn_action) std::exchange(turn_action, nullptr)();
    release_meetings(w);
    release_barriers();
    return true;
  }
  return false;
}

[[noreturn]] void report_deadlock() {
  int n_meeting = 0;
  for (int w = 0; w < n_warps; ++w) {
    n_meeting += __builtin_popcount(warps[w].meeting);
    if (warps[w].alive) threadIdx.x = 32 * w + __builtin_ctz(warps[w].alive);
  }
  fail("deadlock: %d threads wait at barriers and %d for lanes of their warp", n_alive - n_meeting,
       n_meeting);
}

void run_block(bool reversed) {
  n_alive = blockDim.x;
  n_warps = (n_alive + 31) / 32;
  for (int w = 0; w < n_warps; ++w) {
    const int n_lanes = n_alive - 32 * w;
    const unsigned lanes = n_lanes >= 32 ? all_lanes : (1u << n_lanes) - 1;
    warps[w] = {lanes, lanes, 0};
  }
  for (Barrier& barrier : barriers) barrier = {};
  poison_shared();
  forget_copies();
  forget_wgmmas();
  while (step(reversed)) continue;
  if (n_alive) report_deadlock();
  check_shared_margins();
}

}  // namespace

void run_grid(void (*entry)(const void*), const void* arguments) {
  kernel = entry;
  turn_action = nullptr;
  kernel_arguments = arguments;
  for (Thread& thread : threads) thread.started = false;
  for (unsigned y = 0; y < gridDim.y; ++y) {
    for (unsigned x = 0; x < gridDim.x; ++x) {
      blockIdx = {x, y, 0};
      run_block((x + y) % 2);
    }
  }
}

void after_warp_turn(void (*action)()) { turn_action = action; }

void meet_warp(unsigned mask, Instruction instruction, void* operands) {
  if (!(mask & own_lane())) fail("the mask %#x leaves out its own lane", mask);
  Thread& thread = threads[threadIdx.x];
  thread.mask = mask;
  thread.instruction = instruction;
  thread.operands = operands;
  warps[threadIdx.x / 32].meeting |= own_lane();
  suspend();
}

int meet_block(int id, int n_threads, bool vote) {
  if (id < 0 || id >= n_barriers || n_threads % 32) {
    fail("there is no barrier %d for %d threads", id, n_threads);
  }
  Barrier& barrier = barriers[id];
  if (barrier.n_arrived && barrier.n_expected != n_threads) {
    fail("threads disagree on how many meet at barrier %d", id);
  }
  barrier.n_expected = n_threads;
  barrier.n_arrived += 1;
  barrier.n_votes += vote;
  barrier.lanes[threadIdx.x / 32] |= own_lane();
  suspend();
  return threads[threadIdx.x].n_votes;
}

}  // namespace emulator
