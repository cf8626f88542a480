// What the emulator's runtime offers to kernels. It includes nothing, so kernels compile quickly.
#pragma once

#pragma GCC visibility push(default)

struct Index3 {
  unsigned x, y, z;
};

extern Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned all_lanes = 0xffffffff;

// Ends the launch with an error that names the current block and thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Waits for the lanes in `mask`, then calls `instruction` once with each lane's `operands`.
// Lanes that are outside the mask or have exited give null.
using Instruction = void (*)(void* const* operands);
void meet_warp(unsigned mask, Instruction instruction, void* operands);

// Waits for `n_threads`, or for all that are alive if that is 0. Returns how many voted true.
int meet_block(int barrier, int n_threads, bool vote);

char* shared_base();
unsigned shared_offset(const void* pointer);

enum class Shuffle { index, up, down, butterfly };
unsigned long long shuffle(unsigned mask, Shuffle, unsigned long long bits, int lane, int width);
unsigned ballot(unsigned mask, bool vote);

float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);
float bfloat16_to_float(unsigned short bits);
unsigned short float_to_bfloat16(float value);
float float8_to_float(unsigned char bits);
unsigned char float_to_float8(float value);

// Of a product's operands. Two of float8 take the place of one 16-bit value.
enum class Format { half, bfloat16, float8, int8 };  // the sums of int8 are integers

void start_copy(void* shared, const void* global);
void commit_copies();
void wait_for_copies(int n_pending);

void mma(float* sums, const unsigned* a, const unsigned* b, Format);
void load_matrices(unsigned* registers, const void* row, bool transpose);
void store_matrices(void* row, const unsigned* registers);

struct Wgmma {
  int n;
  bool add;
  float* sums;
  const unsigned* a_registers;  // null if A is in shared memory
  unsigned long long a_descriptor, b_descriptor;
  bool transpose_a, transpose_b;
  Format format;
};
void fence_async_proxy();
void wgmma_fence();
void wgmma_start(Wgmma operands);
void wgmma_commit();
void wgmma_wait(int n_pending);

}  // namespace emulator

#pragma GCC visibility pop
