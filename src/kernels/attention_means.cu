// Each query's means under its softmax, which derivatives need. Groups own queries.
#include "fusefield/attention/problem.cuh"

namespace fusefield {

// A first derivative needs only the mean pull, which is the upstream gradient times the result.
template <typename A, bool IsSecond>
struct AttentionMeans {
  static constexpr int min_blocks = A::min_blocks;
  using T = typename A::T;

  struct Args {
    Matrices<T> results;
    typename A::Problem problem;
  };

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    const Owner owner(blockIdx.x, problem.q.n_rows);
    if (owner.set >= problem.n_sets) return;
    auto g = owner.load<A::value_size>(problem.g);
    const auto statistic = [&](int number, int row) -> float& {
      return *problem.statistic(number, owner.set, owner.row(row));
    };
    float pulls[2] = {}, drifts[2] = {}, both[2] = {};
    if constexpr (IsSecond) {
      auto q = owner.load<A::key_size>(problem.q), u = owner.load<A::key_size>(problem.u);
      const float largest[2] = {statistic(0, 0), statistic(0, 1)};
      const float inverses[2] = {statistic(1, 0), statistic(1, 1)};
      typename A::Keys tiles(problem, owner.set);
      tiles.for_each([&](char* keys, i64 first_key) {
        const auto scores = A::scores(problem, owner, q, keys, first_key);
        const auto pull = A::products(g, keys + A::key_bytes), drift = A::products(u, keys);
#pragma unroll
        for (int v = 0; v < scores.n_values; ++v) {
          const int row = v / 2 % 2;
          const float p = problem.exponential(scores.values[v] - largest[row]) * inverses[row];
          const float moved = p * problem.scale * drift.values[v];
          pulls[row] += p * pull.values[v], drifts[row] += moved;
          both[row] += moved * pull.values[v];
        }
      });
      tiles.finish();
    } else {
      const auto results = owner.load<A::value_size>(args.results);
#pragma unroll
      for (int i = 0; i < g.n_pairs; ++i) {
        const Pair upstream = unpack<T>(g.pairs[i]), result = unpack<T>(results.pairs[i]);
        pulls[i % 2] += upstream.x * result.x + upstream.y * result.y;
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float pull = sum_of_row(pulls[row]), drift = sum_of_row(drifts[row]);
      const float covariance = sum_of_row(both[row]) - pull * drift;
      if (threadIdx.x % 4) continue;
      statistic(2, row) = pull;
      if (IsSecond) statistic(3, row) = drift, statistic(4, row) = covariance;
    }
  }
};

}  // namespace fusefield
