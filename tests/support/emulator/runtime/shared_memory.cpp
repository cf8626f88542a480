// Shared memory, and cp.async into it.
//
// It ends within 128 bytes of pages that fault. The margins that alignment leaves on both sides
// hold poison, so a read there gives NaN, and a write is found when the block ends.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t region_bytes = 16 << 20;

char *region, *open_begin, *open_end, *base;
unsigned size;

size_t round_up(size_t n, size_t multiple) { return (n + multiple - 1) / multiple * multiple; }

void require_poison(const char* begin, const char* end) {
  for (const char* byte = begin; byte < end; ++byte) {
    if (static_cast<unsigned char>(*byte) != poison) {
      fail("the block wrote byte %td of %u bytes of shared memory", byte - base, size);
    }
  }
}

struct Copy {
  void* to;
  const void* from;
  void complete() const { std::memcpy(to, from, 16); }
};

AsyncQueue<Copy> copies[max_threads];

}  // namespace

void allocate_shared(unsigned n_bytes) {
  if (region) munmap(region, region_bytes);
  region = reserve(region_bytes);
  size = n_bytes;
  open_end = region + region_bytes / 2;
  open_begin = open_end - round_up(size, getpagesize());
  base = open_end - round_up(size, 128);
  unprotect(open_begin, open_end - open_begin);
}

void poison_shared() { std::memset(open_begin, poison, open_end - open_begin); }

void check_shared_margins() {
  require_poison(open_begin, base);
  require_poison(base + size, open_end);
}

bool is_near_shared(const void* address) {
  return address >= region && address < region + region_bytes;
}

char* shared_base() { return base; }

unsigned shared_size() { return size; }

unsigned shared_offset(const void* pointer) {
  if (!is_near_shared(pointer)) fail("%p does not point into shared memory", pointer);
  return static_cast<const char*>(pointer) - base;
}

void require_shared_row(const void* row, const char* instruction) {
  const int offset = shared_offset(row);
  if (offset % 16) fail("%s of a misaligned row at byte %d", instruction, offset);
  if (offset < 0 || offset + 16 > int(size)) {
    fail("%s of byte %d of %u bytes of shared memory", instruction, offset, size);
  }
}

void start_copy(void* shared, const void* global) {
  require_shared_row(shared, "cp.async");
  if (reinterpret_cast<uintptr_t>(global) % 16) fail("cp.async from misaligned %p", global);
  std::memset(shared, poison, 16);  // the old contents may be gone at any moment from now on
  copies[threadIdx.x].open.push_back({shared, global});
}

void commit_copies() { copies[threadIdx.x].commit(); }

void wait_for_copies(int n_pending) { copies[threadIdx.x].wait(n_pending); }

void forget_copies() {
  for (unsigned t = 0; t < blockDim.x; ++t) copies[t].clear();
}

}  // namespace emulator
