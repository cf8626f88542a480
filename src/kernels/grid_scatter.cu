// The parameter gradient of levels that fit in shared memory.
//
// A block sums one feature of one level (blockIdx.y) over its share of the batch (blockIdx.x), and
// writes that partial sum for reduce_gradient. A thread takes four consecutive samples: its loads
// are wide, and neighbours on a ray that share a cell are added up before they reach an atomic.
//
// With two `Halves`, one block has a level's even entries and another the odd ones. Neighbours
// along axis 0 must then differ in that, so that each block gets one side of every pair.
#include "fusefield/grids/contributions.cuh"
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

template <typename Grid, typename Real, typename TableSums, int Halves>
struct GridScatter {
  static constexpr int min_blocks = 1;
  static constexpr int F = Grid::n_features;
  using Samples = Contributions<Grid, Real>;
  using Level = typename Grid::Level;
  using Corners = typename Samples::Corners;

  struct Job {
    Level level;
    float* partials;  // [share of the batch][feature][entry]
  };

  struct Args {
    GradientSource source;
    Job jobs[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const int index = blockIdx.y / Halves / F, parity = blockIdx.y % Halves;
    const Job job = args.jobs[index];
    const GradientSource& source = args.source;
    const int feature = blockIdx.y / Halves % F, n_sums = job.level.n_entries / Halves;
    const int n = source.n_samples_for(index);
    const int begin = 4 * global_thread_index(), step = 4 * gridDim.x * blockDim.x;
    typename Samples::Position positions[4];
    const auto four_upstream = [&](int first) {
      Vector<Real, 4> values;
      Samples::four_upstream(values.values, source, job.level, feature, first);
      return values;
    };

    u32 largest = 0;
    const auto note_largest = [&](int first, const Vector<Real, 4>& values) {
      if constexpr (is_dual<Real>) Samples::four_positions(positions, source, first);
#pragma unroll
      for (int s = 0; s < 4; ++s) {
        largest = greater(largest, Samples::bound(job.level, positions[s], values[s]));
      }
    };
    if constexpr (TableSums::n_passes == 1) {
      for_each_loaded<is_dual<Real> ? 1 : 4>(begin, n, step, four_upstream, note_largest);
    }
    const TableSums sums(shared_memory<int>() + 32, ceil_div(n_sums, 8) * 8);
    sums.clear();
    const int exponent = exponent_of_terms(block_max(largest, shared_memory<u32>()));
    const float scale = power_of_two(TableSums::scale_exponent(exponent));

    const auto add_all = [&](const Level& level, int pass) {
      for (int first = begin; first < n; first += step) {
        Samples::four_positions(positions, source, first);
        const auto values = four_upstream(first);
        typename Samples::Spot cells[4];
#pragma unroll
        for (int s = 0; s < 4; ++s) {
          cells[s] = Samples::locate(level, positions[s], Samples::seed(source), first + s);
        }
#pragma unroll 1
        for (int group = 0; group < Corners::n_groups; ++group) {
          add_four(sums, level, cells, group, values, scale, pass);
        }
      }
    };
    for_each_pass<TableSums>([&](int pass) {
      with_known_indexing(job.level, [&](const Level& level) { add_all(level, pass); });
    });
    __syncthreads();

    float* partial = job.partials + (blockIdx.x * F + feature) * job.level.n_entries + parity;
    const float unit = TableSums::unit(exponent);
#pragma unroll 4
    for (int i = threadIdx.x; i < n_sums; i += blockDim.x) {
      partial[Halves * i] = sums.template totals<1>(i)[0] * unit;
    }
  }

  DEVICE static void add_four(const TableSums& sums, const Level& level,
                              const typename Samples::Spot (&cells)[4], int group,
                              const Vector<Real, 4>& values, float scale, int pass) {
    constexpr int size = Corners::group_size, n_corners = Corners::n_sides * size;
    float terms[n_corners] = {};
#pragma unroll
    for (int s = 0; s < 4; ++s) {
#pragma unroll
      for (int k = 0; k < n_corners; ++k) {
        terms[k] += Samples::term(cells[s], k / size, group * size + k % size, values[s] * scale);
      }
      bool next_is_in_same_cell = s < 3;
#pragma unroll
      for (int d = 0; d < Grid::n_dims; ++d) {
        next_is_in_same_cell &= cells[s].lower[d] == cells[(s + 1) % 4].lower[d];
      }
      if (next_is_in_same_cell) continue;

      u32 indices[n_corners];
#pragma unroll
      for (int side = 0; side < Corners::n_sides; ++side) {
        const auto entries = Grid::template entries<Corners>(level, cells[s], side, group);
#pragma unroll
        for (int k = 0; k < size; ++k) indices[side * size + k] = entries[k];
      }
      u32 places[n_corners / Halves];
      typename TableSums::Term rounded[n_corners / Halves];
#pragma unroll
      for (int k = 0; k < n_corners / Halves; ++k) {
        const bool is_own = (indices[k] ^ blockIdx.y) % Halves == 0;
        const int other = (k + size) % n_corners;
        places[k] = (is_own ? indices[k] : indices[other]) / Halves;
        rounded[k] = TableSums::term(is_own ? terms[k] : terms[other]);
      }
#pragma unroll
      for (float& term : terms) term = 0.f;
      sums.add(places, rounded, pass);
    }
  }
};

}  // namespace fusefield
