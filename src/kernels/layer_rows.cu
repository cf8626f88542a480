// The passes over a layer's rows that no matrix product does on its way.
#include "fusefield/gemm/rows.cuh"
#include "fusefield/gemm/scale.cuh"
#include "fusefield/networks/activations.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Writes one side of a skip connection's inputs. Tangents come to the scale that both sides share.
template <typename T>
struct CopyRows {
  static constexpr int min_blocks = 1;
  static constexpr int group = 16 / sizeof(T);

  struct Args {
    const T* from;
    T* to;
    const Scale *own, *other;  // null for plain values
    Scale* common;
    SampleCount n_samples;
    u32 n_columns, from_stride, to_stride;
  };

  DEVICE static void run(const Args& args) {
    const u32 i = group * global_thread_index();
    const i64 row = i / args.n_columns, column = i % args.n_columns;
    if (row >= rows_of_products(args.n_samples)) return;
    Vector<float, group> values =
        widen(load_vector<group>(args.from + row * args.from_stride + column));
    if (args.own) {
      const int shift = common_shift(*args.own, *args.other);
      const float factor = args.own->factor_to(shift);
#pragma unroll
      for (int j = 0; j < group; ++j) values[j] *= factor;
      const u32 largest = greater(args.own->true_largest(), args.other->true_largest());
      if (i == 0) *args.common = Scale::shifted(largest, shift);
    }
    store_vector(args.to + row * args.to_stride + column, narrow<T>(values));
  }
};

// The true sums of each column, as one share for each row of blocks. A block takes 64 columns.
template <typename T>
struct SumColumns {
  static constexpr int min_blocks = 1;
  static constexpr int across = 16;

  struct Args {
    const T* values;
    const Scale* scale;
    float* shares;
    SampleCount n_samples;
    u32 n_columns, samples_per_tile, rows_per_tile;  // rows may be sums over samples already
  };

  DEVICE static void run(const Args& args) {
    const u32 n_rows = ceil_div(u32(args.n_samples), args.samples_per_tile) * args.rows_per_tile;
    const u32 down = blockDim.x / across, column = 4 * (blockIdx.x * across + threadIdx.x % across);
    Vector<float, 4> sums = {};
    if (column < args.n_columns) {
#pragma unroll 8
      for (u32 row = blockIdx.y * down + threadIdx.x / across; row < n_rows;
           row += gridDim.y * down) {
        const auto values = widen(load_vector<4>(args.values + i64(row) * args.n_columns + column));
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] += values[j];
      }
    }
    float* const of_row = shared_memory<float>();
    store_vector(of_row + 4 * threadIdx.x, sums);
    __syncthreads();
    const u32 own = 4 * across * blockIdx.x + threadIdx.x;
    if (threadIdx.x >= 4 * across || own >= args.n_columns) return;
    float sum = 0;
#pragma unroll 8
    for (u32 row = 0; row < down; ++row) sum += of_row[4 * across * row + threadIdx.x];
    args.shares[blockIdx.y * args.n_columns + own] = sum * args.scale->unit;
  }
};

// The output activation in a second derivative. The pointers after `tangent_sums` may be null.
template <typename Upstream, typename Activation>
struct TangentHead {
  static constexpr int min_blocks = 1;

  struct Args {
    const Upstream* upstream;
    const float* tangent_sums;  // padded
    const float* sums;
    const Upstream* value_upstream;
    float* tangents;
    float* deltas;  // the gradient of `sums`
    SampleCount n_samples;
    u32 n_outputs, n_padded_outputs;
  };

  DEVICE static void run(const Args& args) {
    const u32 i = global_thread_index(), row = i / args.n_outputs;
    if (row >= args.n_samples) return;
    const Taylor y = Activation::at(args.sums ? args.sums[i] : 0.f);
    const float tangent = args.tangent_sums[row * args.n_padded_outputs + i % args.n_outputs];
    if (args.tangents) args.tangents[i] = y.slope * tangent;
    if (!args.deltas) return;
    const float of_value = args.value_upstream ? to_float(args.value_upstream[i]) : 0.f;
    args.deltas[i] = fmaf(of_value, y.slope, to_float(args.upstream[i]) * y.curvature * tangent);
  }
};

}  // namespace fusefield
