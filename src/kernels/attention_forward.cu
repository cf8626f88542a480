// Attention with a running softmax, so that no score reaches memory. Groups own queries.
#include "fusefield/attention/problem.cuh"

namespace fusefield {

template <typename A, typename Output>
struct AttentionForward {
  static constexpr int min_blocks = A::min_blocks;
  using T = typename A::T;

  struct Args {
    Output* results;
    typename A::Problem problem;
  };

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    const Owner owner(blockIdx.x, problem.q.n_rows);
    if (owner.set >= problem.n_sets) return;
    auto q = owner.load<A::key_size>(problem.q);
    Sums<A::value_size> totals = {};
    // Finite, since a tile may have no key that counts.
    float largest[2] = {-3e38f, -3e38f}, sums[2] = {};

    A::template stream_keys<true>(problem, owner.set, [&](auto keys, auto values, i64 first_key) {
      const auto scores = A::scores(problem, owner, q, keys, first_key);
      float fading[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float most = largest[row];
#pragma unroll
        for (int v = 2 * row; v < scores.n_values; v += 4) {
          most = fmaxf(most, fmaxf(scores.values[v], scores.values[v + 1]));
        }
        most = across_row(most, [](float a, float b) { return fmaxf(a, b); });
        fading[row] = problem.exponential(largest[row] - most);
        largest[row] = most;
        sums[row] *= fading[row];
      }
#pragma unroll
      for (int v = 0; v < totals.n_values; ++v) totals.values[v] *= fading[v / 2 % 2];
      Operand<A::n_rows> weights;
#pragma unroll
      for (int i = 0; i < weights.n_pairs; ++i) {
        const float low = problem.exponential(scores.values[2 * i] - largest[i % 2]);
        const float high = problem.exponential(scores.values[2 * i + 1] - largest[i % 2]);
        sums[i % 2] += low + high;
        weights.pairs[i] = pack<T>(low, high);
      }
      multiply<T, true, true>(totals, weights, values);
    });

    const float inverses[2] = {1 / sum_of_row(sums[0]), 1 / sum_of_row(sums[1])};
    owner.store(args.results, problem.q.n_rows, totals, {inverses[0], inverses[1]});
#pragma unroll
    for (int row = 0; row < 2 && threadIdx.x % 4 == 0; ++row) {
      const i64 query = owner.row(row);
      *problem.statistic(0, owner.set, query) = largest[row];
      *problem.statistic(1, owner.set, query) = query < problem.q.n_rows ? inverses[row] : 0.f;
    }
  }
};

}  // namespace fusefield
