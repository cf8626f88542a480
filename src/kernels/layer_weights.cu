// Between a layer's parameters as `params` holds them and as matrix products do.
#include "fusefield/common.cuh"

namespace fusefield {

// Rounds matrices, or their transposes, and pads them with zeros. blockIdx.y is the matrix, and a
// thread writes four adjacent values.
template <typename T, int MaxJobs>
struct PadWeights {
  static constexpr int min_blocks = 1;

  struct Job {
    const float *weights, *biases;
    T* padded;
    float* padded_biases;
    u32 n_rows, n_columns, stride, n_padded_rows, n_padded_columns, transposes;
    u32 first_of_gap, end_of_gap;  // padded columns before a skip connection's
    u32 n_padded_biases;
  };

  struct Args {
    Job jobs[MaxJobs];
  };

  DEVICE static float weight(const Job& job, u32 row, u32 column) {
    if (column >= job.first_of_gap) {
      if (column < job.end_of_gap) return 0;
      column -= job.end_of_gap - job.first_of_gap;
    }
    const bool is_inside = row < job.n_rows && column < job.n_columns;
    return is_inside ? job.weights[i64(row) * job.stride + column] : 0;
  }

  DEVICE static void run(const Args& args) {
    const Job job = args.jobs[blockIdx.y];
    const i64 i = global_thread_index(), first = 4 * i;
    if (i < job.n_padded_biases) job.padded_biases[i] = i < job.n_rows ? job.biases[i] : 0;
    const u32 across = job.transposes ? job.n_padded_rows : job.n_padded_columns;
    if (first >= i64(job.n_padded_rows) * job.n_padded_columns) return;
    const u32 outer = first / across, inner = first % across;
    Vector<float, 4> values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      values[j] = job.transposes ? weight(job, inner + j, outer) : weight(job, outer, inner + j);
    }
    store_vector(job.padded + first, narrow<T>(values));
  }
};

// Adds up a gradient's padded shares, one for each split of the batch, always in the same order.
struct AddSplits {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* shares;
    float* gradient;
    i64 adds_to_gradient;
    SampleCount n_rows;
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
