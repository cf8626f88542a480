// Adds partial sums in a fixed order and hands the result to the sink.
//
// The first block totals the loss. Each of the others has a piece of one segment of the parameters:
// some of the network's matrices, or a small grid level. Where there are many partial sums,
// `n_lanes` lanes share them.
#include "fusefield/gradient_sinks.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// Segments start and end at multiples of `Alignment` parameters.
template <int Alignment, int MaxSegments, typename Sink>
struct ReduceGradient {
  static constexpr int min_blocks = 4;
  static constexpr int in_flight = 4;

  struct Segment {
    const float* partials;  // [part][feature][entry], where parameters are [entry][feature]
    int first_block;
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
    Segment segments[MaxSegments];
  };

  // Other kernels may lend it some of their blocks. Any beyond the last segment do nothing.
  DEVICE static void run(const Args& args, u32 block = blockIdx.x) {
    if (block == 0) {
      if (args.n_partial_losses) total_loss(args);
      return;
    }
    const Segment segment = job_of_block(args.segments, block);
    const int vector_bits = 6 - __ffs(segment.n_lanes), vectors_per_warp = 1 << vector_bits;
    const int first_part = lane_index() >> vector_bits;
    const u32 warp = ((block - segment.first_block) * blockDim.x + threadIdx.x) / 32;
    const u32 p = (warp * vectors_per_warp + (lane_index() & (vectors_per_warp - 1))) * Alignment;
    const bool is_owner = p < segment.n_params && first_part == 0;
    typename Sink::template Loaded<Alignment> loaded;
    if (is_owner) loaded = Sink::template load<Alignment>(args.sink, segment.first_param + p);
    const auto verdicts = Sink::verdicts(args.sink);

    Vector<float, Alignment> sum = {};
    if (p < segment.n_params) sum = add_parts(segment, p, first_part);
    for (int step = vectors_per_warp; step < 32; step *= 2) {
#pragma unroll
      for (int k = 0; k < Alignment; ++k) sum[k] += __shfl_xor_sync(all_lanes, sum[k], step);
    }
    if (Sink::admits(verdicts) && is_owner && Sink::matters(args.sink, sum, segment.is_matrix)) {
      Sink::take(args.sink, segment.first_param + p, sum, loaded, segment.is_matrix);
    }
  }

  DEVICE static Vector<float, Alignment> add_parts(const Segment& segment, u32 p, int first_part) {
    const u32 n_entries = segment.n_params >> segment.feature_bits;
    u32 places[Alignment];
#pragma unroll
    for (int k = 0; k < Alignment; ++k) {
      const u32 entry = (p + k) >> segment.feature_bits;
      places[k] = (p + k - (entry << segment.feature_bits)) * n_entries + entry;
    }
    Vector<float, Alignment> sum = {};
#pragma unroll 1
    for (int part = first_part; part < segment.n_parts; part += in_flight * segment.n_lanes) {
      Vector<float, Alignment> loaded[in_flight] = {};
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const u32 own = part + j * segment.n_lanes;
        if (own >= segment.n_parts) continue;
        const float* partial = segment.partials + own * segment.n_params;
        if (segment.feature_bits == 0) {
          loaded[j] = load_vector<Alignment>(partial + p);
        } else {
#pragma unroll
          for (int k = 0; k < Alignment; ++k) loaded[j][k] = partial[places[k]];
        }
      }
#pragma unroll
      for (int j = 0; j < in_flight * Alignment; ++j) {
        sum[j % Alignment] += loaded[j / Alignment][j % Alignment];
      }
    }
    return sum;
  }

  DEVICE static void total_loss(const Args& args) {
    const auto verdicts = Sink::verdicts(args.sink);
    float sum = 0.f;
    for_each_loaded<4>(
        threadIdx.x, args.n_partial_losses, blockDim.x,
        [&](int i) { return args.partial_losses[i]; }, [&](int, float loss) { sum += loss; });
    const bool is_admitted = Sink::admits(verdicts);
    float* sums = shared_memory<float>();
    sum = warp_sum(sum);
    if (lane_index() == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_sum(lane_index() < blockDim.x / 32 ? sums[lane_index()] : 0.f);
    if (threadIdx.x == 0) Sink::finish(args.sink, args.loss, sum, is_admitted);
  }
};

}  // namespace fusefield
