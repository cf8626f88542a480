// Between a layer's parameters as `params` holds them and as matrix products do.
#include "fusefield/common.cuh"

namespace fusefield {

// Rounds a matrix, or its transpose, and pads it with zeros. A thread writes four adjacent values.
template <typename T>
struct PadWeights {
  static constexpr int min_blocks = 1;

  struct Args {
    const float *weights, *biases;
    T* padded;
    float* padded_biases;
    u32 n_rows, n_columns, stride, n_padded_rows, n_padded_columns, transposes;
    u32 first_of_gap, end_of_gap;  // padded columns before a skip connection's
    u32 n_padded_biases;
  };

  DEVICE static float weight(const Args& args, u32 row, u32 column) {
    if (column >= args.first_of_gap) {
      if (column < args.end_of_gap) return 0;
      column -= args.end_of_gap - args.first_of_gap;
    }
    const bool is_inside = row < args.n_rows && column < args.n_columns;
    return is_inside ? args.weights[i64(row) * args.stride + column] : 0;
  }

  DEVICE static void run(const Args& args) {
    const i64 i = global_thread_index(), first = 4 * i;
    if (i < args.n_padded_biases) args.padded_biases[i] = i < args.n_rows ? args.biases[i] : 0;
    const u32 across = args.transposes ? args.n_padded_rows : args.n_padded_columns;
    if (first >= i64(args.n_padded_rows) * args.n_padded_columns) return;
    const u32 outer = first / across, inner = first % across;
    Vector<float, 4> values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      values[j] = args.transposes ? weight(args, inner + j, outer) : weight(args, outer, inner + j);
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
    i64 adds_to_gradient, n_rows;
    u32 n_columns, stride, n_padded_rows, n_padded_columns, n_splits;
  };

  DEVICE static void run(const Args& args) {
    const i64 i = global_thread_index(), row = i / args.n_columns, column = i % args.n_columns;
    if (row >= args.n_rows) return;
    const float* share = args.shares + row * args.n_padded_columns + column;
    const i64 share_size = i64(args.n_padded_rows) * args.n_padded_columns;
    float sum = 0;
#pragma unroll 16
    for (u32 split = 0; split < args.n_splits; ++split) sum += share[split * share_size];
    float& gradient = args.gradient[row * args.stride + column];
    gradient = args.adds_to_gradient ? gradient + sum : sum;
  }
};

}  // namespace fusefield
