// Each group of a block *owns* 64 queries or keys, while the others are *streamed* past it.
#pragma once

#include "fusefield/networks/tiles.cuh"

namespace fusefield {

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

// A set, and the first row that this thread's group owns there.
//
// A thread's pairs are neighbours in memory, so that they move together. That *shuffles* the
// columns, which no product notices, since all its operands come this way.
struct Owner {
  i64 set, first_row;

  // That of the thread's pair number i.
  DEVICE i64 row(int i) const { return first_row + row_of_pair(i); }

  template <int Columns>
  static constexpr int run = Columns % 32 ? 2 : 4;

  // Where in memory the thread's value number v lies.
  template <int Columns>
  DEVICE static int column(int v) {
    constexpr int n = run<Columns>;
    return v / 4 / n * n * 8 + n * column_of_pair(0) + v / 4 % n * 2 + v % 2;
  }

  template <int Columns, typename T>
  DEVICE Operand<Columns> load(const Matrices<T>& matrices) const {
    constexpr int n = run<Columns>;
    Operand<Columns> operand;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T* from = matrices.row(set, row(r));
#pragma unroll
      for (int i = r; i < operand.n_pairs; i += 2 * n) {
        const auto pairs =
            load_vector<n>(reinterpret_cast<const u32*>(from + column<Columns>(2 * i)));
#pragma unroll
        for (int j = 0; j < n; ++j) operand.pairs[i + 2 * j] = pairs[j];
      }
    }
    return operand;
  }

  // Into dense matrices of `n_rows`, with a factor for each of the thread's rows.
  template <typename Output, int Columns>
  DEVICE void store(Output* matrices, i64 n_rows, const Sums<Columns>& sums, Pair factors) const {
    constexpr int n = run<Columns>;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row(r) >= n_rows) continue;
      Output* to = matrices + (set * n_rows + row(r)) * Columns;
#pragma unroll
      for (int v = 2 * r; v < sums.n_values; v += 4 * n) {
        Vector<float, 2 * n> values;
#pragma unroll
        for (int j = 0; j < 2 * n; ++j) {
          values[j] = (r ? factors.y : factors.x) * sums.values[v + j / 2 * 4 + j % 2];
        }
        store_in_one_piece(to + column<Columns>(v), narrow<Output>(values));
      }
    }
  }
};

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

// The dot products of the thread's two rows.
template <typename T, int Columns>
DEVICE Pair dot_rows(const Operand<Columns>& left, const Operand<Columns>& right) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < left.n_pairs; ++i) {
    const Pair a = unpack<T>(left.pairs[i]), b = unpack<T>(right.pairs[i]);
    sums[i % 2] += a.x * b.x + a.y * b.y;
  }
  return {sum_of_row(sums[0]), sum_of_row(sums[1])};
}

// The largest squared length of a row, from which float16 weights get their scale. Rows that are
// not finite do not count, or they would spoil all others.
template <typename T>
class LongestRow {
 public:
  template <int Columns>
  DEVICE void offer(const Operand<Columns>& rows) {
    const Pair squares = dot_rows<T>(rows, rows);
    if (squares.x < infinity()) square_ = fmaxf(square_, squares.x);
    if (squares.y < infinity()) square_ = fmaxf(square_, squares.y);
  }

  DEVICE void report(float* longest) const {
    if (!is_same<T, half>) return;
    const u32 bits = warp_max(__float_as_uint(square_));
    if (lane_index() == 0) atomicMax(reinterpret_cast<u32*>(longest), bits);
  }

 private:
  float square_ = 0;
};

}  // namespace fusefield
