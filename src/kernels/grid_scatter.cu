// The parameter gradient of levels that fit in shared memory.
//
// A block sums one feature of one level (blockIdx.y) over its share of the batch (blockIdx.x), and
// writes that partial sum for reduce_gradient. A thread takes four consecutive samples: its loads
// are wide, and neighbours on a ray that share a cell are added up before they reach an atomic.
#include "fusefield/grids/exact_sums.cuh"
#include "fusefield/grids/grid.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

template <typename Grid>
struct GridScatter {
  static constexpr int min_blocks = 1;
  static constexpr int F = Grid::n_features;
  using Corners = typename Grid::Writes;

  struct Job {
    Level level;
    float* partials;  // [share of the batch][feature][entry]
  };

  struct Args {
    const float* x;
    const float* upstream;
    i64 n_samples;
    i64 seed;
    int stride;
    Job jobs[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const Job job = args.jobs[blockIdx.y / F];
    const int feature = blockIdx.y % F, n = args.n_samples, n_entries = job.level.n_entries;
    const float* upstream =
        args.upstream + (job.level.first_upstream_plane + feature) * args.stride;
    const int begin = 4 * global_thread_index(), step = 4 * gridDim.x * blockDim.x;
    const auto four_upstream = [&](int first) {
      Vector<float, 4> values = load_vector<4>(upstream + first);
#pragma unroll
      for (int s = 1; s < 4; ++s) values[s] = first + s < n ? values[s] : 0.f;
      return values;
    };

    u32 largest = 0;
#pragma unroll 8
    for (int first = begin; first < n; first += step) {
      const auto values = four_upstream(first);
#pragma unroll
      for (int s = 0; s < 4; ++s) largest = greater(largest, magnitude_bits(values[s]));
    }
    const ExactSums sums(shared_memory<int>() + 32, ceil_div(n_entries, 8) * 8);
    sums.clear();
    const int exponent = exponent_of(block_max(largest, shared_memory<u32>()));
    const float scale = power_of_two(ExactSums::scale_exponent(exponent));

    with_known_indexing(job.level, [&](const Level& level) {
      for (int first = begin; first < n; first += step) {
        typename Grid::Position positions[4];
        Grid::four_positions(positions, args.x, first, n);
        const auto values = four_upstream(first);
        Cell<Grid::n_dims> cells[4];
#pragma unroll
        for (int s = 0; s < 4; ++s) {
          cells[s] = Grid::locate_for_writing(level, positions[s], args.seed, first + s);
        }
#pragma unroll 1
        for (int group = 0; group < Corners::n_groups; ++group) {
          add_four(sums, level, cells, group, values, scale);
        }
      }
    });
    __syncthreads();

    float* partial = job.partials + (blockIdx.x * F + feature) * n_entries;
    const float unit = ExactSums::unit(exponent);
#pragma unroll 4
    for (int entry = threadIdx.x; entry < n_entries; entry += blockDim.x) {
      partial[entry] = sums.total(entry) * unit;
    }
  }

  DEVICE static void add_four(const ExactSums& sums, const Level& level,
                              const Cell<Grid::n_dims> (&cells)[4], int group,
                              const Vector<float, 4>& values, float scale) {
    constexpr int size = Corners::group_size, n_corners = Corners::n_sides * size;
    float terms[n_corners] = {};
#pragma unroll
    for (int s = 0; s < 4; ++s) {
#pragma unroll
      for (int k = 0; k < n_corners; ++k) {
        terms[k] +=
            values[s] * scale * Corners::weight(cells[s], k / size, group * size + k % size);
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
      int rounded[n_corners];
#pragma unroll
      for (int k = 0; k < n_corners; ++k) {
        rounded[k] = __float2int_rn(terms[k]);
        terms[k] = 0.f;
      }
      sums.add(indices, rounded);
    }
  }
};

}  // namespace fusefield
