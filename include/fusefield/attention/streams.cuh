// How the attention kernels get their operands. Each group of a block *owns* 64 queries or keys,
// which stay in registers. The others are *streamed* through shared memory, a tile at a time.
#pragma once

#include "fusefield/networks/tiles.cuh"

namespace fusefield {

constexpr int attention_threads = 2 * group_threads, owned_rows = 2 * tile_rows;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// A matrix for each set. Rows start on 16 bytes, and beyond the last they repeat it.
template <typename T>
struct Matrices {
  const T* data;
  i64 set_stride, row_stride, n_rows;

  DEVICE const T* row(i64 set, i64 number) const {
    return data + set * set_stride + lesser(number, n_rows - 1) * row_stride;
  }
};

// A block's set, and the first row that this thread's group owns there.
struct Owner {
  i64 set, first_row;

  DEVICE Owner(i64 block, i64 n_rows) {
    const i64 per_set = ceil_div<i64>(n_rows, owned_rows);
    set = block / per_set;
    first_row = block % per_set * owned_rows + group_index() * tile_rows;
  }

  // That of the thread's pair number i.
  DEVICE i64 row(int i) const { return first_row + row_of_pair(i); }

  template <int Columns, typename T>
  DEVICE Operand<Columns> load(const Matrices<T>& matrices) const {
    const T* rows[2] = {matrices.row(set, row(0)), matrices.row(set, row(1))};
    Operand<Columns> operand;
#pragma unroll
    for (int i = 0; i < operand.n_pairs; ++i) {
      operand.pairs[i] = *reinterpret_cast<const u32*>(rows[i % 2] + column_of_pair(i));
    }
    return operand;
  }

  // Into dense matrices of `n_rows`, with a factor for each of the thread's rows.
  template <typename Output, int Columns>
  DEVICE void store(Output* matrices, i64 n_rows, const Sums<Columns>& sums, Pair factors) const {
#pragma unroll
    for (int i = 0; i < sums.n_pairs; ++i) {
      const float factor = i % 2 ? factors.y : factors.x;
      const Vector<float, 2> pair = {factor * sums.values[2 * i], factor * sums.values[2 * i + 1]};
      if (row(i) >= n_rows) continue;
      store_vector(matrices + (set * n_rows + row(i)) * Columns + column_of_pair(i),
                   narrow<Output>(pair));
    }
  }
};

// Eight lanes take a block of 8x8, so that they meet in no bank.
template <int Rows, int Columns, typename T>
DEVICE void start_tile_copy(char* to, const Matrices<T>& matrices, i64 set, i64 first_row) {
  constexpr int n_pieces = Rows * Columns / 8;
#pragma unroll
  for (int round = 0; round < ceil_div(n_pieces, attention_threads); ++round) {
    const int piece = round * attention_threads + threadIdx.x;
    const int row = piece / Columns * 8 + piece % 8, block = piece % Columns / 8;
    if (n_pieces % attention_threads && piece >= n_pieces) break;
    start_copy_of_16_bytes(to + block * Blocked<Rows>::column_stride + 16 * row,
                           matrices.row(set, first_row + row) + 8 * block);
  }
}

// For the rows from `first` to `end`, calls fill(stage, row) and then use(stage, row) for each
// tile. With two stages, the next tile arrives while this one is used.
template <int Rows, int Stages, int StageBytes, typename Fill, typename Use>
DEVICE void stream(i64 first, i64 end, Fill fill, Use use) {
  int stage = 0;
  const auto start = [&](int place, i64 row) {
    if (row < end) fill(shared_memory<char>() + place * StageBytes, row);
    commit_copies();
  };
  start(0, first);
#pragma unroll 1
  for (i64 row = first; row < end; row += Rows) {
    wait_for_copies<0>();
    publish_operands();
    __syncthreads();
    if (Stages == 2) start(stage ^ 1, row + Rows);
    use(shared_memory<char>() + stage * StageBytes, row);
    if (Stages == 1) {
      __syncthreads();
      start(0, row + Rows);
    }
    stage ^= Stages - 1;
  }
}

// Over the four lanes that share a row.
template <typename Value, typename Join>
DEVICE Value across_row(Value value, Join join) {
  value = join(value, __shfl_xor_sync(all_lanes, value, 1));
  return join(value, __shfl_xor_sync(all_lanes, value, 2));
}

DEVICE float sum_of_row(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

DEVICE float largest_of_row(float value) {
  return across_row(value, [](float a, float b) { return fmaxf(a, b); });
}

DEVICE u64 union_of_row(u64 bits) {
  return across_row(bits, [](u64 a, u64 b) { return a | b; });
}

// Of a thread's value number v in a tile of sums.
DEVICE int column_of_value(int v) { return column_of_pair(v / 2) + v % 2; }

}  // namespace fusefield
