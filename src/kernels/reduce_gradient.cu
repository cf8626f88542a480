// Adds partial sums in a fixed order and hands the result to the sink.
//
// blockIdx.y is a segment of the parameters: the network's matrices, or one small grid level.
// Where there are many partial sums, `n_lanes` lanes share them. One warp also totals the loss.
#include "fusefield/gradient_sinks.cuh"

namespace fusefield {

// Segments start and end at multiples of `Alignment` parameters.
template <int Alignment, typename Sink>
struct ReduceGradient {
  static constexpr int min_blocks = 1;

  struct Segment {
    const float* partials;  // [part][feature][entry], where parameters are [entry][feature]
    u32 first_param;
    u32 n_params;
    int n_parts;
    int n_lanes;
    int feature_bits;
    int is_matrix;
  };

  struct Args {
    const float* partial_losses;
    float* loss;
    int n_partial_losses;
    typename Sink::Args sink;
    Segment segments[17];
  };

  DEVICE static void run(const Args& args) {
    if (args.n_partial_losses && blockIdx.x == gridDim.x - 1 && blockIdx.y == 0 &&
        threadIdx.x < 32) {
      float sum = 0.f;
#pragma unroll 8
      for (int i = threadIdx.x; i < args.n_partial_losses; i += 32) sum += args.partial_losses[i];
      sum = warp_sum(sum);
      if (threadIdx.x == 0) Sink::finish(args.sink, args.loss, sum);
    }

    const Segment segment = args.segments[blockIdx.y];
    const u32 n_entries = segment.n_params >> segment.feature_bits;
    const int vectors_per_warp = 32 / segment.n_lanes, first_part = lane_index() / vectors_per_warp;
    const u32 per_warp = vectors_per_warp * Alignment, n_warps = gridDim.x * blockDim.x / 32;
    for (u32 base = u32(global_thread_index() / 32) * per_warp; base < segment.n_params;
         base += n_warps * per_warp) {
      const u32 p = base + lane_index() % vectors_per_warp * Alignment;
      Vector<float, Alignment> sum = {};
      if (p < segment.n_params) {
        u32 places[Alignment];
#pragma unroll
        for (int k = 0; k < Alignment; ++k) {
          const u32 entry = (p + k) >> segment.feature_bits;
          places[k] = (p + k - (entry << segment.feature_bits)) * n_entries + entry;
        }
#pragma unroll 4
        for (int part = first_part; part < segment.n_parts; part += segment.n_lanes) {
          const float* partial = segment.partials + u64(part) * segment.n_params;
#pragma unroll
          for (int k = 0; k < Alignment; ++k) sum[k] += partial[places[k]];
        }
      }
      for (int step = vectors_per_warp; step < 32; step *= 2) {
#pragma unroll
        for (int k = 0; k < Alignment; ++k) sum[k] += __shfl_xor_sync(all_lanes, sum[k], step);
      }
      if (p < segment.n_params && first_part == 0) {
        Sink::take(args.sink, segment.first_param + p, sum, segment.is_matrix);
      }
    }
  }
};

}  // namespace fusefield
