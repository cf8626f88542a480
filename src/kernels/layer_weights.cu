// Between a layer's weights as `params` holds them and as matrix products do.
#include "fusefield/common.cuh"

namespace fusefield {

// Rounds a matrix, or its transpose, and pads it with zeros. A thread writes four adjacent values.
template <typename T>
struct PadWeights {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* weights;
    T* padded;
    u32 n_rows, n_columns, row_stride, column_stride, n_padded_rows, n_padded_columns;
  };

  DEVICE static void run(const Args& args) {
    const i64 first = 4 * global_thread_index();
    const u32 row = first / args.n_padded_columns, column = first % args.n_padded_columns;
    if (row >= args.n_padded_rows) return;
    Vector<float, 4> values = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (row < args.n_rows && column + j < args.n_columns) {
        values[j] = args.weights[i64(row) * args.row_stride + i64(column + j) * args.column_stride];
      }
    }
    store_vector(args.padded + first, narrow<T>(values));
  }
};

// Adds up a gradient's padded shares, one for each split of the batch, always in the same order.
struct AddSplits {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* shares;
    float* gradient;
    i64 adds_to_gradient;
    u32 n_rows, n_columns, n_padded_rows, n_padded_columns, n_splits;
  };

  DEVICE static void run(const Args& args) {
    const i64 i = global_thread_index(), row = i / args.n_columns;
    if (row >= args.n_rows) return;
    const float* share = args.shares + row * args.n_padded_columns + i % args.n_columns;
    const i64 stride = i64(args.n_padded_rows) * args.n_padded_columns;
    float sum = 0;
#pragma unroll 16
    for (u32 split = 0; split < args.n_splits; ++split) sum += share[split * stride];
    args.gradient[i] = args.adds_to_gradient ? args.gradient[i] + sum : sum;
  }
};

}  // namespace fusefield
