// One small kernel for each primitive in include/fusefield/ptx. Each thread reads its operands
// from `in` and writes its results to `out`, so the tests alone say which lane holds what.
#include "fusefield/common.cuh"
#include "fusefield/ptx/math.cuh"
#include "fusefield/ptx/mma.cuh"
#include "fusefield/ptx/wgmma.cuh"

namespace fusefield {

template <typename In, typename Out>
struct Probe {
  static constexpr int min_blocks = 1;
  struct Args {
    const In* in;
    Out* out;
  };
};

DEVICE void copy_to_shared(const u32* from, int n_words) {
  for (int i = threadIdx.x; i < n_words; i += blockDim.x) shared_memory<u32>()[i] = from[i];
}

template <bool Relu>
struct Pack : Probe<Pair, u32> {
  DEVICE static void run(const Args& args) {
    const Pair pair = args.in[global_thread_index()];
    args.out[global_thread_index()] =
        Relu ? pack_relu<half>(pair.x, pair.y) : pack<half>(pair.x, pair.y);
  }
};

#if FUSEFIELD_ARCH >= 89
struct PackFloat8 : Probe<Vector<float, 4>, u32> {
  DEVICE static void run(const Args& args) {
    const auto four = args.in[global_thread_index()];
    args.out[global_thread_index()] = pack_float8(four[0], four[1], four[2], four[3]);
  }
};
#endif

struct Unpack : Probe<u32, Pair> {
  DEVICE static void run(const Args& args) {
    args.out[global_thread_index()] = unpack<half>(args.in[global_thread_index()]);
  }
};

struct KeepWherePositive : Probe<u32, u32> {
  DEVICE static void run(const Args& args) {
    const u32* own = args.in + 2 * threadIdx.x;
    args.out[threadIdx.x] = keep_where_positive<half>(own[0], own[1]);
  }
};

struct FastMath : Probe<float, float> {
  DEVICE static void run(const Args& args) {
    const float x = args.in[threadIdx.x];
    float* out = args.out + 5 * threadIdx.x;
    out[0] = fast_exp2(x);
    out[1] = fast_log2(x);
    out[2] = fast_sqrt(x);
    out[3] = fast_reciprocal(x);
    out[4] = fast_sin(x);
  }
};

// The emulator's versions of these built-ins are held to the same expectations as a GPU's.
struct Rounding : Probe<float, i64> {
  DEVICE static void run(const Args& args) {
    const float x = args.in[threadIdx.x];
    i64* out = args.out + 3 * threadIdx.x;
    out[0] = __float2int_rn(x);
    out[1] = __float2int_rd(x);
    out[2] = __float2uint_rn(x);
  }
};

struct WarpExchanges : Probe<u32, u32> {
  DEVICE static void run(const Args& args) {
    const u32 x = args.in[threadIdx.x];
    u32* out = args.out + 8 * threadIdx.x;
    out[0] = warp_max(x);
    out[1] = u32(warp_sum(float(x)));
    out[2] = __shfl_sync(all_lanes, x, 3, 8);
    out[3] = __shfl_up_sync(all_lanes, x, 2);
    out[4] = __shfl_down_sync(all_lanes, x, 2);
    out[5] = __shfl_xor_sync(all_lanes, x, 5);
    out[6] = __popc(__ballot_sync(all_lanes, x & 1));
    out[7] = __syncthreads_or(threadIdx.x == 40);
  }
};

// Each group of 64 threads reverses its values.
struct NamedBarriers : Probe<u32, u32> {
  DEVICE static void run(const Args& args) {
    shared_memory<u32>()[threadIdx.x] = args.in[global_thread_index()];
    sync_threads(1 + threadIdx.x / 64, 64);
    args.out[global_thread_index()] = shared_memory<u32>()[threadIdx.x ^ 63];
  }
};

// Two groups of copies, each read as soon as its wait allows.
struct AsyncCopies : Probe<u32, u32> {
  DEVICE static void run(const Args& args) {
    u32* shared = shared_memory<u32>();
    const int first = 8 * threadIdx.x;
    prefetch_to_l2(args.in + first);
    for (int i = first; i < first + 8; i += 4) {
      start_copy_of_16_bytes(shared + i, args.in + i);
      commit_copies();
    }
    wait_for_copies<1>();
    store_vector(args.out + first, load_vector<4>(shared + first));
    wait_for_copies<0>();
    store_vector(args.out + first + 4, load_vector<4>(shared + first + 4));
  }
};

// A lane's input is four registers of a, then two of b. `out` holds the sums to add to.
struct Mma : Probe<u32, float> {
  DEVICE static void run(const Args& args) {
    const u32* own = args.in + 6 * threadIdx.x;
    auto sums = load_vector<4>(args.out + 4 * threadIdx.x);
    mma<half>(sums.values, own, own + 4);
    store_vector(args.out + 4 * threadIdx.x, sums);
  }
};

// Lane l points at row 31 - l, so that rows are not simply where they would be in a dense array.
template <bool Transpose>
struct LoadBlocks : Probe<u32, u32> {
  DEVICE static void run(const Args& args) {
    copy_to_shared(args.in, 128);
    __syncthreads();
    Vector<u32, 4> blocks;
    load_four_blocks<Transpose>(blocks.values, shared_memory<u32>() + 4 * (31 - threadIdx.x));
    store_vector(args.out + 4 * threadIdx.x, blocks);
  }
};

#if FUSEFIELD_ARCH >= 90
struct StoreBlocks : Probe<u32, u32> {
  DEVICE static void run(const Args& args) {
    store_four_blocks(shared_memory<u32>() + 4 * (31 - threadIdx.x), args.in + 4 * threadIdx.x);
    __syncthreads();
    store_vector(args.out + 4 * threadIdx.x,
                 load_vector<4>(shared_memory<u32>() + 4 * threadIdx.x));
  }
};
#endif

#if FUSEFIELD_ARCH == 90
// Runs `start(sums)` on the sums in `out`, after copying `n_words` of operands to shared memory.
template <int N, typename Start>
DEVICE void run_wgmma(const u32* operands, int n_words, float* out, Start start) {
  copy_to_shared(operands, n_words);
  publish_to_wgmma();
  __syncthreads();
  auto sums = load_vector<N / 2>(out + N / 2 * threadIdx.x);
  static_for<N / 2>([&](auto i) { pin(sums[i.value]); });
  wgmma_begin();
  start(sums.values);
  wgmma_commit();
  wgmma_wait<0>();
  static_for<N / 2>([&](auto i) { pin(sums[i.value]); });
  store_vector(out + N / 2 * threadIdx.x, sums);
}

// The input is each thread's four registers of a, then the blocks of b.
template <int N, bool Add, bool RowsAlongN, int KStride, int NStride>
struct Wgmma : Probe<u32, float> {
  DEVICE static void run(const Args& args) {
    auto a = load_vector<4>(args.in + 4 * threadIdx.x);
    static_for<4>([&](auto i) { pin(a[i.value]); });
    const u64 b = operand_descriptor(shared_memory<u32>(), KStride, NStride);
    run_wgmma<N>(args.in + 4 * 128, 8 * N, args.out,
                 [&](float* sums) { wgmma<half, N, Add, RowsAlongN>(sums, a.values, b); });
  }
};

// The input is the blocks of a (16x64), then those of b (16xN), each row of blocks together.
template <int N, bool Add>
struct WgmmaFromShared : Probe<u32, float> {
  DEVICE static void run(const Args& args) {
    const u64 a = operand_descriptor(shared_memory<u32>(), 128, 256);
    run_wgmma<N>(args.in, 8 * (64 + N), args.out, [&](float* sums) {
      wgmma_from_shared<half, N, Add>(sums, a, advance_descriptor(a, 2048));
    });
  }
};

template <int N>
struct WgmmaOuter : Probe<u32, float> {
  DEVICE static void run(const Args& args) {
    const u64 a = operand_descriptor(shared_memory<u32>(), 16 * 64, 128);
    const u64 b = advance_descriptor(operand_descriptor(shared_memory<u32>(), 16 * N, 128), 2048);
    run_wgmma<N>(args.in, 8 * (64 + N), args.out,
                 [&](float* sums) { wgmma_outer<half, N>(sums, a, b); });
  }
};
#endif

}  // namespace fusefield
