// Lays keys and values out as the other kernels stream them. A block of one group takes 64 keys.
#include "fusefield/attention/problem.cuh"

namespace fusefield {

template <typename A>
struct AttentionTiles {
  static constexpr int min_blocks = 1;
  using T = typename A::T;

  struct Args {
    typename A::Problem problem;
  };

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    const typename A::Queries owner{problem.own_set(), blockIdx.x % problem.n_splits * tile_rows};
    lay_out<A::key_size>(problem, owner, 0);
    lay_out<A::value_size>(problem, owner, 1);
  }

 private:
  template <int Columns>
  DEVICE static void lay_out(const typename A::Problem& problem, const typename A::Queries& owner,
                             int place) {
    const auto rows = owner.template load<Columns>(place ? problem.v : problem.k);
    LongestRow<T> longest;
    longest.offer(rows);
    if (problem.longest) longest.report(problem.longest + place);
    const i64 n_tiles = ceil_div<i64>(problem.k.n_rows, A::n_rows), tile = owner.row(0) / A::n_rows;
    if (tile >= n_tiles) return;
    char* const start = problem.key_tiles + place * A::key_bytes +
                        (owner.set * n_tiles + tile) * (A::key_bytes + A::value_bytes);
#pragma unroll
    for (int i = 0; i < rows.n_pairs; ++i) {
      const int offset = i / 2 * Blocked<A::n_rows>::column_stride + owner.row(i) % A::n_rows * 16;
      const bool exists = owner.row(i) < problem.k.n_rows;
      reinterpret_cast<u32*>(start + offset)[threadIdx.x % 4] = exists ? rows.pairs[i] : 0;
    }
  }
};

}  // namespace fusefield
