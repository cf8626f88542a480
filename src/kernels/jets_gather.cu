// Writes the jets of a grid's features. blockIdx.y is the level, and adjacent lanes share a sample.
#include "fusefield/grids/spline_grid.cuh"
#include "fusefield/jets/curve.cuh"

namespace fusefield {

// The mask `Summed` has those of the grid's axes that the Laplacian sums.
template <typename T, typename Grid, typename Layout, u32 Summed>
struct JetsGather {
  static constexpr int min_blocks = 1;
  static constexpr int D = Grid::n_dims, V = lesser(Grid::n_features, 4);
  static constexpr int n_lanes = Grid::n_features / V;

  struct Args {
    const float* x;
    const float* params;
    float* jets;
    SampleCount n_samples;
    int stride;
    ActiveLevels active;
    SplineLevel levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const SplineLevel& level = args.levels[blockIdx.y];
    const int i = global_thread_index() / n_lanes, first = threadIdx.x % n_lanes * V;
    if (i >= int(args.n_samples)) return;
    const auto rows = Grid::template blend<T, V, true, Summed>(
        args.params, level, level.fade(args.active), Grid::position(args.x, i), first);
    const i64 stride = args.stride;
#pragma unroll
    for (int f = 0; f < V; ++f) {
      float* jet = args.jets + (level.first_feature + first + f) * Layout::count * stride + i;
      jet[0] = rows[0][f];
      for (int input = 0; D < Layout::n_inputs && input < Layout::n_inputs; ++input) {
        if (Grid::Axes::axis_of(input) >= D) jet[(1 + input) * stride] = 0.f;
      }
#pragma unroll
      for (int d = 0; d < D; ++d) jet[(1 + Grid::Axes::at(d)) * stride] = rows[1 + d][f];
      if (Layout::has_laplacian)
        jet[Layout::laplacian * stride] = Summed ? rows[D + (Summed != 0)][f] : 0.f;
    }
  }
};

}  // namespace fusefield
