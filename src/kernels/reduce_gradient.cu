// Adds partial sums in a fixed order and hands the result to the sink.
//
// blockIdx.y is a segment of the parameters: the network's matrices, or one small grid level.
// Where there are many partial sums, `n_lanes` lanes share them. The first block totals the loss.
#include "fusefield/gradient_sinks.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Segments start and end at multiples of `Alignment` parameters.
template <int Alignment, typename Sink>
struct ReduceGradient {
  static constexpr int min_blocks = 4;
  static constexpr int in_flight = 6;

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
    if (blockIdx.x == 0) {
      if (args.n_partial_losses && blockIdx.y == 0) total_loss(args);
      return;
    }

    const Segment segment = args.segments[blockIdx.y];
    const u32 n_entries = segment.n_params >> segment.feature_bits;
    const int vectors_per_warp = 32 / segment.n_lanes, first_part = lane_index() / vectors_per_warp;
    const u32 per_warp = vectors_per_warp * Alignment, n_warps = (gridDim.x - 1) * blockDim.x / 32;
    for (u32 base = u32((global_thread_index() - blockDim.x) / 32) * per_warp;
         base < segment.n_params; base += n_warps * per_warp) {
      const u32 p = base + lane_index() % vectors_per_warp * Alignment;
      Vector<float, Alignment> sum = {};
      if (p < segment.n_params) {
        Sink::for_each_input(args.sink, segment.first_param + p,
                             [](const void* address, int) { prefetch_to_l2(address); });
        u32 places[Alignment];
#pragma unroll
        for (int k = 0; k < Alignment; ++k) {
          const u32 entry = (p + k) >> segment.feature_bits;
          places[k] = (p + k - (entry << segment.feature_bits)) * n_entries + entry;
        }
        for (int part = first_part; part < segment.n_parts; part += in_flight * segment.n_lanes) {
          float loaded[in_flight][Alignment] = {};
#pragma unroll
          for (int j = 0; j < in_flight; ++j) {
            const int own = part + j * segment.n_lanes;
            const float* partial = segment.partials + u64(own) * segment.n_params;
#pragma unroll
            for (int k = 0; k < Alignment; ++k) {
              if (own < segment.n_parts) loaded[j][k] = partial[places[k]];
            }
          }
#pragma unroll
          for (int j = 0; j < in_flight * Alignment; ++j)
            sum[j % Alignment] += loaded[j / Alignment][j % Alignment];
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

  DEVICE static void total_loss(const Args& args) {
    float sum = 0.f;
#pragma unroll 8
    for (int i = threadIdx.x; i < args.n_partial_losses; i += blockDim.x)
      sum += args.partial_losses[i];
    float* sums = shared_memory<float>();
    sum = warp_sum(sum);
    if (lane_index() == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_sum(lane_index() < blockDim.x / 32 ? sums[lane_index()] : 0.f);
    if (threadIdx.x == 0) Sink::finish(args.sink, args.loss, sum);
  }
};

}  // namespace fusefield
