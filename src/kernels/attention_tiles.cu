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
    const Owner owner{problem.own_set(), blockIdx.x % problem.n_splits * tile_rows};
    write<A::key_size>(problem, owner, 0);
    write<A::value_size>(problem, owner, 1);
  }

 private:
  template <int Columns>
  DEVICE static void write(const typename A::Problem& problem, const Owner& owner, int place) {
    auto rows = owner.load<Columns>(place ? problem.v : problem.k);
    LongestRow<T> longest;
    longest.offer(rows);
    if (problem.longest) longest.report(problem.longest + place);
#pragma unroll
    for (int i = 0; i < rows.n_pairs; ++i) {
      if (owner.row(i) >= problem.k.n_rows) rows.pairs[i] = 0;
    }
    if (const i64 tile = owner.row(0) / A::n_rows; tile < A::n_key_tiles(problem)) {
      lay_out<A::n_rows>(A::matrix_at(A::key_tile(problem, owner.set, tile), place), owner, rows);
    }
  }
};

}  // namespace fusefield
