// Shuffles and votes.
#include "runtime.h"

namespace emulator {
namespace {

struct Exchange {
  int source;
  unsigned long long sent, received;
};

void exchange(void* const* operands) {
  for (int lane = 0; lane < 32; ++lane) {
    if (auto* own = static_cast<Exchange*>(operands[lane])) {
      const auto* source = static_cast<Exchange*>(operands[own->source]);
      own->received = source ? source->sent : ~0ull;  // undefined on a GPU, so poison
    }
  }
}

void count_votes(void* const* operands) {
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) {
    if (operands[lane]) votes |= *static_cast<unsigned*>(operands[lane]) << lane;
  }
  for (int lane = 0; lane < 32; ++lane) {
    if (operands[lane]) *static_cast<unsigned*>(operands[lane]) = votes;
  }
}

int source_lane(Shuffle mode, int operand, int width) {
  const int own = threadIdx.x % 32, first = own / width * width, last = first + width - 1;
  if (mode == Shuffle::index) return first + operand % width;
  if (mode == Shuffle::up) return own - operand >= first ? own - operand : own;
  const int source = mode == Shuffle::down ? own + operand : own ^ operand;
  return source <= last ? source : own;
}

}  // namespace

unsigned long long shuffle(unsigned mask, Shuffle mode, unsigned long long bits, int lane,
                           int width) {
  Exchange own{source_lane(mode, lane & 31, width), bits, 0};
  meet_warp(mask, exchange, &own);
  return own.received;
}

unsigned ballot(unsigned mask, bool vote) {
  unsigned votes = vote;
  meet_warp(mask, count_votes, &votes);
  return votes;
}

}  // namespace emulator
