// Matrix products on tiles of 64 samples, by a *group* of four warps with 16 samples each.
//
// One set of layouts serves both kinds of tensor core. Hopper's wgmma and the older mma.sync agree
// on registers, and a matrix of contiguous 8x8 blocks suits wgmma and ldmatrix alike, transposed or
// not, without bank conflicts.
#pragma once

#include "fusefield/common.cuh"
#include "fusefield/ptx/mma.cuh"
#include "fusefield/ptx/wgmma.cuh"

namespace fusefield {

constexpr int tile_rows = 64;
constexpr int group_threads = 128;
constexpr int block_bytes = 128;
constexpr bool has_wgmma = FUSEFIELD_ARCH == 90;

// The shuffle tells the compiler that a warp's lanes agree, which frees registers.
DEVICE int group_index() { return __shfl_sync(all_lanes, int(threadIdx.x / group_threads), 0); }

DEVICE int warp_in_group() { return threadIdx.x % group_threads / 32; }

// A thread holds pairs of adjacent columns. Its pair number i lies here in the tile.
DEVICE int row_of_pair(int i) { return 16 * warp_in_group() + lane_index() / 4 + i % 2 * 8; }
DEVICE int column_of_pair(int i) { return i / 2 * 8 + 2 * int(threadIdx.x % 4); }

// A thread's part of a tile in 16 bits: the left operand of a product. Several `Tiles`, which then
// share each load of the weights, take turns every 16 columns.
template <int Columns, int Tiles = 1>
struct Operand {
  static constexpr int n_pairs = Tiles * Columns / 4;
  u32 pairs[n_pairs];

  template <int Part>
  DEVICE Operand<Part, Tiles>& columns_from(int first) {
    return *reinterpret_cast<Operand<Part, Tiles>*>(pairs + Tiles * first / 4);
  }

  DEVICE void set_tile(int tile, const Operand<Columns>& own) {
#pragma unroll
    for (int i = 0; i < own.n_pairs; ++i) pairs[(i / 4 * Tiles + tile) * 4 + i % 4] = own.pairs[i];
  }
};

// The same in float32: the result of a product. Pair i is values 2i and 2i + 1.
template <int Columns, int Tiles = 1>
struct Sums {
  static constexpr int n_pairs = Tiles * Columns / 4, n_values = 2 * n_pairs;
  float values[n_values];

  template <int Part>
  DEVICE Sums<Part, Tiles>& columns_from(int first) {
    return *reinterpret_cast<Sums<Part, Tiles>*>(values + Tiles * first / 2);
  }

  DEVICE Sums<Columns> of_tile(int tile) const {
    Sums<Columns> own;
#pragma unroll
    for (int v = 0; v < own.n_values; ++v)
      own.values[v] = values[(v / 8 * Tiles + tile) * 8 + v % 8];
    return own;
  }
};

// A matrix of 8x8 blocks, each row-major. Blocks run down the rows first, so that any range of
// columns is contiguous.
template <int Rows>
struct Blocked {
  static constexpr int column_stride = Rows / 8 * block_bytes;
  char* bytes;

  DEVICE Blocked from_column(int column) const { return {bytes + column / 8 * column_stride}; }
};

// Call after writing shared memory that a product will read, before the barrier.
DEVICE void publish_operands() {
#if FUSEFIELD_ARCH == 90
  publish_to_wgmma();
#endif
}

#if FUSEFIELD_ARCH == 90
template <typename Value, int N>
DEVICE void pin_all(Value (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// Covers N columns with the widths that wgmma() offers: visit(Constant<first>, Constant<width>).
template <int N, int First = 0, typename Visit>
DEVICE void for_each_wgmma_piece(Visit visit) {
  constexpr int left = N - First;
  if constexpr (left > 0) {
    constexpr int width = left >= 128 ? 128 : left >= 64 ? 64 : left >= 32 ? 32 : 16;
    visit(Constant<First>{}, Constant<width>{});
    for_each_wgmma_piece<N, First + width>(visit);
  }
}
#endif

// Products run in the background on Hopper. They start between `begin_products` and `end_products`,
// and `await_products` waits for all but the newest `Pending` such runs. Both name the arrays that
// the thread has just written, or will use next.
template <typename... Arrays>
DEVICE void begin_products(Arrays&... arrays) {
#if FUSEFIELD_ARCH == 90
  (pin_all(arrays), ...);
  wgmma_begin();
#endif
}

DEVICE void end_products() {
#if FUSEFIELD_ARCH == 90
  wgmma_commit();
#endif
}

template <int Pending, typename... Arrays>
DEVICE void await_products(Arrays&... arrays) {
#if FUSEFIELD_ARCH == 90
  wgmma_wait<Pending>();
  (pin_all(arrays), ...);
#endif
}

struct NothingMeanwhile {
  template <typename Step>
  DEVICE void operator()(Step) const {}
};

// Part of a product: sums (+)= K columns of an operand times a matrix of blocks at these strides.
// meanwhile(Constant<i>) is called for each 16 of those columns, once their share is under way.
template <typename T, bool Backward, bool Add, int KStride, int NStride, int N, int K, int Tiles,
          typename Meanwhile = NothingMeanwhile>
DEVICE void start_product(Sums<N, Tiles>& sums, const Operand<K, Tiles>& operand,
                          const char* matrix, Meanwhile meanwhile = {}) {
#if FUSEFIELD_ARCH == 90
  static_assert(Tiles == 1);
  const u64 descriptor = operand_descriptor(matrix, KStride, NStride);
  static_for<K / 16>([&](auto step) {
    constexpr int k = decltype(step)::value;
    for_each_wgmma_piece<N>([&](auto first, auto width) {
      constexpr int n = decltype(first)::value;
      wgmma<T, decltype(width)::value, Add || k != 0, Backward>(
          sums.values + n / 2, operand.pairs + 4 * k,
          advance_descriptor(descriptor, 2 * k * KStride + n / 8 * NStride));
    });
    meanwhile(step);
  });
#else
  if constexpr (!Add) sums = {};
  const int lane = lane_index();
  const char* row = matrix + lane / 16 * NStride + lane / 8 % 2 * KStride + lane % 8 * 16;
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      u32 blocks[4];
      load_four_blocks<Backward>(blocks, row, 2 * k * KStride + 2 * n * NStride);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        float* own = sums.values + 8 * (Tiles * n + tile);
        mma<T>(own, operand.pairs + 4 * (Tiles * k + tile), blocks);
        mma<T>(own + 4, operand.pairs + 4 * (Tiles * k + tile), blocks + 2);
      }
    }
  }
  static_for<K / 16>(meanwhile);
#endif
}

// What a product may start from: `ones` times an N x 8 matrix whose rows add up to the biases.
template <int Tiles>
struct BiasTerm {
  Operand<16, Tiles> ones;  // in its first 8 columns
  const char* matrix;
};

// sums (+)= operand times the N x K matrix's transpose, or if `Backward` times the K x N matrix.
template <typename T, bool Backward, bool Add, bool HasBias = false, int N, int K, int Tiles,
          typename Meanwhile = NothingMeanwhile>
DEVICE void multiply(Sums<N, Tiles>& sums, Operand<K, Tiles>& operand,
                     Blocked<Backward ? K : N> matrix, BiasTerm<Tiles> bias = {},
                     Meanwhile meanwhile = {}) {
  constexpr int n_stride = Backward ? matrix.column_stride : block_bytes;
  constexpr int k_stride = Backward ? block_bytes : matrix.column_stride;
#if FUSEFIELD_ARCH == 90
  pin_all(operand.pairs);
  if constexpr (HasBias) pin_all(bias.ones.pairs);
  if constexpr (Add) pin_all(sums.values);
  wgmma_begin();
#endif
  if constexpr (HasBias) start_product<T, false, Add, 0, block_bytes>(sums, bias.ones, bias.matrix);
  start_product<T, Backward, Add || HasBias, k_stride, n_stride>(sums, operand, matrix.bytes,
                                                                 meanwhile);
#if FUSEFIELD_ARCH == 90
  wgmma_commit();
  wgmma_wait<0>();
  pin_all(sums.values);
  pin_all(operand.pairs);
  if constexpr (HasBias) pin_all(bias.ones.pairs);
#endif
}

// An M x N matrix that sums outer products over samples: a weight gradient.
//
// Its 16x16 patches are dealt to the group's warps. Where M is a multiple of 64, a warp's patches
// form whole rows, as wgmma needs. That can also take in 8 `Extra` columns of the right operand at
// almost no cost: if they are ones, they sum the left operand's columns. That operand's columns
// from `Split` on may lie elsewhere.
template <typename T, int M, int N, int Extra = 0, int Split = N>
class OuterSums {
  static constexpr bool whole_rows = M % 64 == 0;
  static constexpr int n_all_patches = M / 16 * (N / 16), n_patches = ceil_div(n_all_patches, 4);
  static constexpr int row_patches = N / 16;

 public:
  static_assert(Extra == 0 || (has_wgmma && whole_rows));
  static constexpr int n_values = 8 * n_patches + M / 64 * Extra / 2;
  float values[n_values];

  // Adds the transpose of `left` (64 x M) times `right` (64 x N). See add_outer_products.
  DEVICE void add(Blocked<tile_rows> left, Blocked<tile_rows> right, Blocked<tile_rows> rest = {}) {
    if constexpr (has_wgmma && whole_rows) {
      add_by_group(left, right, rest);
    } else {
      add_by_warp(left, right, rest);
    }
  }

  DEVICE void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }

  // Calls visit(row, column, pair) for this thread's pairs of adjacent columns.
  template <typename Visit>
  DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4 * n_patches; ++i) {
      if (!exists(i / 4)) continue;
      const float* pair = values + 2 * i + i / (N / 4) * Extra / 2;
      visit(first_row(i / 4) + lane_index() / 4 + i % 2 * 8,
            first_column(i / 4) + column_of_pair(i % 4), Pair{pair[0], pair[1]});
    }
  }

  // Calls visit(row, sum) for this thread's values in the first extra column.
  template <typename Visit>
  DEVICE void for_each_extra(Visit visit) const {
    if (column_of_pair(0) > 0) return;
#pragma unroll
    for (int i = 0; i < (Extra ? M / 32 : 0); ++i) {
      visit(i / 2 * 64 + row_of_pair(i), values[(i / 2 * (N + Extra) + N) / 2 + i % 2 * 2]);
    }
  }

 private:
  static constexpr int stride = Blocked<tile_rows>::column_stride;

  DEVICE void add_by_group(Blocked<tile_rows> left, Blocked<tile_rows> right,
                           Blocked<tile_rows> rest) {
#if FUSEFIELD_ARCH == 90
    const u64 a = operand_descriptor(left.bytes, block_bytes, stride);
    const u64 b = operand_descriptor(right.bytes, block_bytes, stride);
    const u64 c = Split < N ? operand_descriptor(rest.bytes, block_bytes, stride) : b;
#pragma unroll
    for (int k = 0; k < tile_rows / 8; k += 2) {
#pragma unroll
      for (int m = 0; m < M / 64; ++m) {
        const auto add_piece = [&](auto first, auto width) {
          constexpr int n = decltype(first)::value, own = decltype(width)::value;
          wgmma_outer<T, own + (n + own == N ? Extra : 0)>(
              values + (m * (N + Extra) + n) / 2,
              advance_descriptor(a, k * block_bytes + m * 8 * stride),
              advance_descriptor(n < Split ? b : c,
                                 k * block_bytes + (n < Split ? n : n - Split) / 8 * stride));
        };
        for_each_wgmma_piece<Split>(add_piece);
        for_each_wgmma_piece<N, Split>(add_piece);
      }
    }
#endif
  }

  DEVICE void add_by_warp(Blocked<tile_rows> left, Blocked<tile_rows> right,
                          Blocked<tile_rows> rest) {
    const int lane = lane_index(), low = lane / 8 % 2, high = lane / 16;
    const char* a_row = left.bytes + low * stride + high * block_bytes + lane % 8 * 16;
    const char* b_row = right.bytes + high * stride + low * block_bytes + lane % 8 * 16;
    const int gap = Split < N ? rest.bytes - right.from_column(Split).bytes : 0;
#pragma unroll
    for (int k = 0; k < tile_rows / 8; k += 2) {
      u32 a[4], b[row_patches][4];
#pragma unroll
      for (int patch = 0; patch < n_patches; ++patch) {
        if (!exists(patch)) continue;
        if (whole_rows ? patch % row_patches == 0 : patch == 0 || 64 % M != 0) {
          load_four_blocks<true>(a, a_row + k * block_bytes + first_row(patch) / 8 * stride);
        }
        u32* own = b[patch % row_patches];
        if (!whole_rows || patch < row_patches) {
          const int column = first_column(patch);
          load_four_blocks<true>(
              own, b_row + k * block_bytes + column / 8 * stride + (column < Split ? 0 : gap));
        }
        mma<T>(values + 8 * patch, a, own);
        mma<T>(values + 8 * patch + 4, a, own + 2);
      }
    }
  }

  DEVICE static bool exists(int patch) {
    return 4 * patch + 3 < n_all_patches || 4 * patch + warp_in_group() < n_all_patches;
  }

  DEVICE static int first_row(int patch) {
    if (whole_rows) return 64 * (patch / row_patches) + 16 * warp_in_group();
    return 16 * ((4 * patch + warp_in_group()) % (M / 16));
  }

  DEVICE static int first_column(int patch) {
    return 16 * (whole_rows ? patch % row_patches : (4 * patch + warp_in_group()) / (M / 16));
  }
};

// Runs `add_all`, which calls OuterSums::add, and waits for the results. `for_each_sums` passes
// each OuterSums involved to its argument. They have `M` rows.
template <int... M, typename ForEachSums, typename AddAll>
DEVICE void add_outer_products(ForEachSums for_each_sums, AddAll add_all) {
#if FUSEFIELD_ARCH == 90
  if constexpr (((M % 64 == 0) || ...)) {
    for_each_sums([](auto& sums) { pin_all(sums.values); });
    wgmma_begin();
    add_all();
    wgmma_commit();
    wgmma_wait<0>();
    for_each_sums([](auto& sums) { pin_all(sums.values); });
    return;
  }
#endif
  add_all();
}

// A tile's activations and their gradients side by side, in shared or in global memory.
template <bool InShared>
struct Stash : Blocked<tile_rows> {
  DEVICE Stash from_column(int column) const { return {Blocked::from_column(column)}; }

  // Stores that are not `wanted` are left out one by one, since a branch would split a product.
  template <int Columns>
  DEVICE void store(int first_column, const Operand<Columns>& operand, bool wanted = true) const {
#if FUSEFIELD_ARCH >= 90
    if constexpr (InShared) {
#pragma unroll
      for (int i = 0; i < operand.n_pairs; i += 4) {
        if (wanted) store_four_blocks(row_for_four_blocks(first_column, i), operand.pairs + i);
      }
    } else
#endif
      store_pairs(first_column, operand, wanted);
  }

  // For operands that may hold constants. If stmatrix and wgmma share such registers, ptxas 13.0
  // sets them only in time for the wgmma.
  template <int Columns>
  DEVICE void store_pairs(int first_column, const Operand<Columns>& operand,
                          bool wanted = true) const {
    u32* first = first_pair(first_column);
#pragma unroll
    for (int i = 0; i < operand.n_pairs; ++i) {
      if (wanted) first[pair_bytes(i) / 4] = operand.pairs[i];
    }
  }

  // Returns what this warp stored there.
  template <int Columns>
  DEVICE Operand<Columns> load(int first_column) const {
    Operand<Columns> operand;
    if constexpr (InShared) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < operand.n_pairs; i += 4) {
        load_four_blocks<false>(operand.pairs + i, row_for_four_blocks(first_column, i));
      }
      __syncwarp();
    } else {
      const u32* first = first_pair(first_column);
#pragma unroll
      for (int i = 0; i < operand.n_pairs; ++i) operand.pairs[i] = first[pair_bytes(i) / 4];
    }
    return operand;
  }

 private:
  DEVICE static int pair_bytes(int i) { return i / 2 * column_stride + i % 2 * block_bytes; }

  // Where this thread's accesses start, `offset` bytes into its warp's rows.
  DEVICE char* own(int offset) const {
    char* start = bytes + 2 * warp_in_group() * block_bytes + offset;
    return InShared ? as_base_address(start) : start;
  }

  DEVICE u32* first_pair(int first_column) const {
    return reinterpret_cast<u32*>(own(4 * lane_index()) + first_column / 8 * column_stride);
  }

  DEVICE char* row_for_four_blocks(int first_column, int pair) const {
    return own(pair_bytes(lane_index() / 8) + lane_index() % 8 * 16) +
           (first_column / 8 + pair / 2) * column_stride;
  }
};

}  // namespace fusefield
