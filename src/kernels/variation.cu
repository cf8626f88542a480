// A grid's total variation: the squared differences between vertices and their upper neighbours.
//
// A thread takes one vertex of level blockIdx.y. Forward, each warp writes its sum. Backward, the
// gradients of the differences go into jets of `NChannels` planes.
#include "fusefield/grids/vertices.cuh"

namespace fusefield {

template <typename Grid, int NChannels, bool Backward>
struct Variation {
  static constexpr int min_blocks = 1;
  static constexpr int D = Grid::n_dims, F = Grid::n_features, V = lesser(F, 4);

  struct Args {
    const float* draws;
    const float* params;
    const float* upstream;
    float* results;
    SampleCount n_samples;
    int stride;
    ActiveLevels active;
    VertexLevel levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const VertexLevel& level = args.levels[blockIdx.y];
    const int i = global_thread_index();
    const int n = level.n_listed ? level.n_listed : int(args.n_samples);
    const bool counts = i < n && args.active.include(blockIdx.y);
    const auto spot = Grid::locate(level, Grid::position(args.draws, counts ? i : 0), i);
    const float factor = Backward ? 2 * level.weight * *args.upstream : level.weight;
    float sum = 0.f;
#pragma unroll 1
    for (int first = 0; first < F; first += V) {
      const auto read = [&](const Vector<u32, D>& vertex) {
        return Grid::template load<float, V>(args.params, level, Grid::entry(level, vertex), first);
      };
      const auto store = [&](int f, int channel, float gradient) {
        const int plane = (level.first_upstream_plane + first + f) * NChannels + channel;
        if (Backward) args.results[plane * args.stride + i] = gradient;
      };
      const auto own = counts ? read(spot.lower) : Vector<float, V>{};
#pragma unroll
      for (int f = 0; f < V; ++f) store(f, 0, 0.f);
#pragma unroll
      for (int d = 0; d < D; ++d) {
        Vector<u32, D> above = spot.lower;
        const auto neighbour = counts && ++above[d] < level.sides[d] ? read(above) : own;
#pragma unroll
        for (int f = 0; f < V; ++f) {
          const float difference = neighbour[f] - own[f];
          sum += difference * difference;
          store(f, 1 + d, factor * difference);
        }
      }
    }
    if constexpr (!Backward) {
      sum = warp_sum(sum);
      if (lane_index() == 0) args.results[(blockIdx.y * args.stride + i) / 32] = factor * sum;
    }
  }
};

}  // namespace fusefield
