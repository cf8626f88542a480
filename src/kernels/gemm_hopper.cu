// A matrix product on Hopper. Blocks stay resident and take tile after tile.
//
// One thread of the first warpgroup keeps a ring of stages filled through the TMA, which reads
// zeros beyond a matrix's edges. The other two warpgroups multiply 64 rows each with wgmma. While
// they finish a tile, the ring already fills for the next.
//
// wgmma reads transposed operands only in 16 bits. In TF32 the first warpgroup's other three warps
// therefore turn each stage, in place, before it is multiplied.
#include <cute/arch/mma_sm90_desc.hpp>

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/swizzle.hpp>

#include "fusefield/gemm/epilogues.cuh"
#include "fusefield/gemm/problem.cuh"
#include "fusefield/ptx/mma.cuh"
#include "fusefield/ptx/wgmma.cuh"

namespace fusefield {

namespace gmma = cute::SM90::GMMA;

// Every matrix in shared memory has rows of 128 bytes, swizzled in groups of eight.
constexpr int row_bytes = 128;
constexpr int swizzle_bytes = 8 * row_bytes;
using Swizzle = cute::Swizzle<3, 4, 3>;

enum class Store { elements, pairs, boxes };

// `Atom` is CuTe's wgmma for `Width` columns. `Transposed` holds for both operands. Each warp
// stores through `Boxes` buffers of 16 rows.
template <typename T, typename Atom, int Width, bool Transposed, int Stages, Store How, int Boxes,
          typename Epilogue>
struct HopperGemm {
  using Output = typename Epilogue::Output;
  using Fragment = HopperFragment<Width>;
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

  static constexpr int min_blocks = 1;
  static constexpr int n_consumers = 256;
  static constexpr int depth = row_bytes / sizeof(T);
  static constexpr int n_sums = Width / 2;
  static constexpr int a_bytes = tile_height * row_bytes;
  static constexpr int stage_bytes = a_bytes + Width * row_bytes;
  static constexpr int box_bytes = 16 * row_bytes;
  static constexpr int square_bytes = depth * row_bytes;  // what a transposed operand is made of
  static constexpr bool turns = Transposed && sizeof(T) == 4;
  static constexpr bool reads_transposed = Transposed && !turns;
  static constexpr int n_turners = 3;
  static_assert(!Transposed || sizeof(T) > 1);

  struct Args {
    cute::TmaDescriptor a, b, c_boxes;
    Output* c;
    ProblemArgs problem;
    typename Epilogue::Args epilogue;
  };

  struct Shared {
    char stages[Stages][stage_bytes];
    char boxes[n_consumers / 32][Boxes][box_bytes];
    Full full[Stages];
    Empty empty[Stages], turned[Stages];
  };

  struct Cursor {
    int stage = 0;
    u32 phase = 0;

    DEVICE void advance() {
      if (++stage == Stages) stage = 0, phase ^= 1;
    }
  };

  DEVICE static int consumer_warp() { return Fragment::group(); }

  DEVICE static void run(const Args& args) {
    char* const start = shared_memory<char>();
    Shared& shared = *reinterpret_cast<Shared*>(start + -shared_address(start) % swizzle_bytes);
    if (threadIdx.x < Stages) {
      shared.full[threadIdx.x].init(1);
      shared.empty[threadIdx.x].init(n_consumers / 32);
      shared.turned[threadIdx.x].init(n_turners);
      publish_to_wgmma();
    }
    __syncthreads();
    // The shuffle shows the compiler that this is uniform, as wgmma's descriptors should be.
    const int warpgroup = __shfl_sync(all_lanes, threadIdx.x / 128, 0);
    if (warpgroup == 0) {
      cutlass::arch::warpgroup_reg_dealloc<turns ? 72 : 40>();
      if (threadIdx.x == 0) produce(args, shared);
      if constexpr (turns) {
        if (threadIdx.x >= 32) turn_stages(args, shared);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<turns ? 216 : 232>();
      consume(args, shared, warpgroup - 1);
    }
  }

  DEVICE static void produce(const Args& args, Shared& shared) {
    Cursor cursor;
    const Problem problem = args.problem.template read<Transposed>();
    for (int index = blockIdx.x; index < problem.n_tiles(Width); index += gridDim.x) {
      const Tile tile = problem.tile(index, Width, depth);
      for (int step = 0; step < tile.n_steps; ++step, cursor.advance()) {
        Full& full = shared.full[cursor.stage];
        char* const stage = shared.stages[cursor.stage];
        const int l = (tile.first_step + step) * depth;
        shared.empty[cursor.stage].wait(cursor.phase ^ 1);
        full.arrive_and_expect_tx(stage_bytes);
        load<tile_height>(args.a, full, stage, tile.row, l);
        load<Width>(args.b, full, stage + a_bytes, tile.column, l);
      }
    }
  }

  template <int Extent>
  DEVICE static void load(const cute::TmaDescriptor& map, Full& full, char* to, int first, int l) {
    constexpr auto hint = cute::uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto* const barrier = reinterpret_cast<cute::uint64_t*>(&full);
    if constexpr (Transposed) {
#pragma unroll
      for (int i = 0; i < Extent / depth; ++i) {
        cute::SM90_TMA_LOAD_2D::copy(&map, barrier, hint, to + i * square_bytes, first + i * depth,
                                     l);
      }
    } else {
      cute::SM90_TMA_LOAD_2D::copy(&map, barrier, hint, to, l, first);
    }
  }

  DEVICE static void turn_stages(const Args& args, Shared& shared) {
    Cursor cursor;
    const Problem problem = args.problem.template read<Transposed>();
    for (int index = blockIdx.x; index < problem.n_tiles(Width); index += gridDim.x) {
      for (int left = problem.tile(index, Width, depth).n_steps; left; --left, cursor.advance()) {
        shared.full[cursor.stage].wait(cursor.phase);
#pragma unroll 1
        for (int i = threadIdx.x / 32 - 1; i < stage_bytes / square_bytes; i += n_turners) {
          turn_square(shared.stages[cursor.stage] + i * square_bytes);
        }
        publish_to_wgmma();
        __syncwarp();
        if (lane_index() == 0) shared.turned[cursor.stage].arrive();
      }
    }
  }

  // A warp transposes 32 x 32 values. The summed axis comes out shuffled, in both operands alike,
  // so that a lane stores 16 bytes at once and no banks conflict.
  DEVICE static void turn_square(char* square) {
    const int lane = lane_index();
    const int from = Swizzle::apply(lane * row_bytes);
    const int to = Swizzle::apply(lane % 4 * row_bytes + lane / 4 % 2 * 64 + lane / 8 * 16);
    Vector<u32, 4> columns[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      load_four_blocks<false>(columns[i].values, square + (from ^ 16 * i));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      char* const row = square + (to ^ i % 2 * 64) + 4 * i * row_bytes;
      store_vector(reinterpret_cast<u32*>(row), columns[i]);
    }
  }

  DEVICE static void consume(const Args& args, Shared& shared, int half_of_tile) {
    Cursor cursor;
    u32 n_boxes_stored = 0;
    const Problem problem = args.problem.template read<Transposed>();
    for (int index = blockIdx.x; index < problem.n_tiles(Width); index += gridDim.x) {
      const Tile tile = problem.tile(index, Width, depth);
      const Place place{problem, tile, int(threadIdx.x) - 128, n_consumers};
      const typename Epilogue::template Pass<n_sums, Fragment> epilogue(args.epilogue, place);
      SumOf<T> sums[n_sums] = {};
      multiply(sums, shared, cursor, half_of_tile, tile.n_steps);
      float values[n_sums];
      to_floats(values, sums);
      epilogue.apply(values);
      if constexpr (How == Store::boxes) {
        store_boxes(args, shared, tile, values, n_boxes_stored);
      } else {
        store_fragment<Fragment, How == Store::pairs ? 2 : 1>(args.c, problem, tile, values);
      }
    }
    cute::tma_store_wait<0>();
  }

  template <typename Sum>
  DEVICE static void multiply(Sum (&sums)[n_sums], Shared& shared, Cursor& cursor, int half_of_tile,
                              int n_steps) {
    // One wgmma takes a quarter of a step.
    constexpr int quarter_bytes = reads_transposed ? square_bytes / 4 : row_bytes / 4;
    int previous = 0;
    for (Sum& sum : sums) cute::warpgroup_fence_operand(sum);
    for (int step = 0; step < n_steps; ++step, cursor.advance()) {
      const char* const stage = shared.stages[cursor.stage];
      const u64 a = descriptor(stage + half_of_tile * a_bytes / 2), b = descriptor(stage + a_bytes);
      (turns ? shared.turned[cursor.stage] : shared.full[cursor.stage]).wait(cursor.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int offset = 0; offset < 4 * quarter_bytes; offset += quarter_bytes) {
        issue(sums, advance_descriptor(a, offset), advance_descriptor(b, offset),
              cute::make_index_sequence<n_sums>{});
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0 && lane_index() == 0) shared.empty[previous].arrive();
      previous = cursor.stage;
    }
    cute::warpgroup_wait<0>();
    for (Sum& sum : sums) cute::warpgroup_fence_operand(sum);
    if (n_steps > 0 && lane_index() == 0) shared.empty[previous].arrive();
  }

  DEVICE static u64 descriptor(const char* operand) {
    constexpr u64 swizzled = u64(gmma::LayoutType::B128) << 62;
    return swizzled |
           operand_descriptor(operand, reads_transposed ? square_bytes : 16, swizzle_bytes);
  }

  template <typename Sum, size_t... I>
  DEVICE static void issue(Sum (&sums)[n_sums], u64 a, u64 b, cute::index_sequence<I...>) {
    Atom::fma(a, b, sums[I]...);
  }

  // Each warp sends off its own 16 rows, so that warps never wait for one another.
  DEVICE static void store_boxes(const Args& args, Shared& shared, const Tile& tile,
                                 const float (&values)[n_sums], u32& n_stored) {
    constexpr int box_width = row_bytes / sizeof(Output);
    static_assert(Width % box_width == 0);
#pragma unroll
    for (int column = 0; column < Width; column += box_width) {
      char* const box = shared.boxes[consumer_warp()][n_stored++ % Boxes];
      cute::tma_store_wait<Boxes - 1>();
      __syncwarp();
      fill_box<box_width>(box, values + column / 2);
      publish_to_wgmma();
      __syncwarp();
      if (lane_index() == 0) {
        cute::SM90_TMA_STORE_2D::copy(&args.c_boxes, box, tile.column + column,
                                      tile.row + 16 * consumer_warp());
        cute::tma_store_arrive();
      }
    }
  }

  template <int BoxWidth>
  DEVICE static void fill_box(char* box, const float* values) {
    // The swizzle is linear in the bits, so a lane needs to work it out only once.
    constexpr int size = sizeof(Output);
    const int lane = lane_index();
    if constexpr (size == 2) {
      const int first = Swizzle::apply(lane % 16 * row_bytes + lane / 16 * 16);
#pragma unroll
      for (int column = 0; column < BoxWidth; column += 16, values += 8) {
        u32 blocks[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) blocks[i] = pack<Output>(values[2 * i], values[2 * i + 1]);
        store_four_blocks(box + (first ^ column * size), blocks);
      }
    } else {
      const int first = Swizzle::apply(lane / 4 * row_bytes + Fragment::first_column() * size);
#pragma unroll
      for (int i = 0; i < BoxWidth / 2; i += 2) {
        char* const to = box + (first ^ Fragment::column(i) * size) + Fragment::row(i) * row_bytes;
        store_vector(reinterpret_cast<Output*>(to),
                     to_elements<Output>(Vector<float, 2>{values[i], values[i + 1]}));
      }
    }
  }
};

}  // namespace fusefield
