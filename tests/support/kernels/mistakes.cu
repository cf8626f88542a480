// Kernels with the classic mistakes, which the emulator must expose.
#include "fusefield/common.cuh"
#include "fusefield/ptx/mma.cuh"
#include "fusefield/ptx/wgmma.cuh"

namespace fusefield {

struct Mistaken {
  static constexpr int min_blocks = 1;
  struct Args {
    float* data;
    int n;
  };
};

struct ReadShared : Mistaken {
  DEVICE static void run(const Args& args) { *args.data = shared_memory<float>()[args.n]; }
};

struct WriteShared : Mistaken {
  DEVICE static void run(const Args& args) { shared_memory<float>()[args.n] = 1.f; }
};

struct CopyVector : Mistaken {
  DEVICE static void run(const Args& args) {
    store_vector(args.data, load_vector<4>(args.data + args.n));
  }
};

struct IndexRegisters : Mistaken {
  DEVICE static void run(const Args& args) { *args.data = Vector<float, 4>{}[args.n]; }
};

struct LoadBlocksAt : Mistaken {
  DEVICE static void run(const Args& args) {
    u32 blocks[4];
    load_four_blocks<false>(blocks, shared_memory<char>() + args.n);
  }
};

// The first n threads wait at the block's barrier, and the others for their warp.
struct Diverge : Mistaken {
  DEVICE static void run(const Args& args) {
    threadIdx.x < args.n ? __syncthreads() : __syncwarp();
  }
};

struct WaitForTooMany : Mistaken {
  DEVICE static void run(const Args& args) { sync_threads(1, args.n); }
};

// Thread n writes, and all read with no barrier between.
struct Race : Mistaken {
  DEVICE static void run(const Args& args) {
    if (threadIdx.x == args.n) *shared_memory<float>() = 1.f;
    args.data[global_thread_index()] = *shared_memory<float>();
  }
};

struct ReadBeforeCopyEnds : Mistaken {
  DEVICE static void run(const Args& args) {
    float* shared = shared_memory<float>();
    *shared = 5.f;
    start_copy_of_16_bytes(shared, args.data);
    commit_copies();
    wait_for_copies<1>();
    args.data[4] = *shared;
    wait_for_copies<0>();
    args.data[5] = *shared;
  }
};

// Multiplies ones, which gives 16 unless n picks a mistake.
struct MultiplyOnes : Mistaken {
  enum { correct, no_publish, no_wait, early_overwrite, no_begin };

  DEVICE static void run(const Args& args) {
    const u32 ones = pack<half>(1.f, 1.f), a[] = {ones, ones, ones, ones};
    u32* b = shared_memory<u32>();
    b[threadIdx.x] = ones;
    if (args.n != no_publish) publish_to_wgmma();
    __syncthreads();
    float sums[8] = {};
    if (args.n != no_begin) wgmma_begin();
    wgmma<half, 16, false, false>(sums, a, operand_descriptor(b, 128, 256));
    wgmma_commit();
    if (args.n == early_overwrite) b[threadIdx.x] = 0;
    if (args.n != no_wait) wgmma_wait<0>();
    args.data[threadIdx.x] = sums[0];
  }
};

}  // namespace fusefield
