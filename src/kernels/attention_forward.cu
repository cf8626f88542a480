// Attention with a running softmax, so that no score reaches memory. Groups own queries.
#include "fusefield/attention/softmax.cuh"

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
    RunningSoftmax<A::value_size> softmax(problem.rate(), problem.rate());

    typename A::Keys keys(problem, owner.set);
    keys.for_each([&](char* tile, i64 first_key) {
      auto scores = A::scores(problem, owner, q, tile, first_key);
      softmax.exponentiate(scores);
      Operand<A::n_rows> weights;
#pragma unroll
      for (int i = 0; i < weights.n_pairs; ++i) {
        weights.pairs[i] = pack<T>(scores.values[2 * i], scores.values[2 * i + 1]);
      }
      multiply<T, true, true>(softmax.totals, weights, {tile + A::key_bytes});
    });
    keys.finish();

    const Pair inverses = softmax.inverse_sums();
    owner.store(args.results, problem.q.n_rows, softmax.totals, inverses);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const i64 query = owner.row(row);
      if (threadIdx.x % 4) continue;
      *problem.statistic(0, owner.set, query) = softmax.largest[row];
      *problem.statistic(1, owner.set, query) = query >= problem.q.n_rows ? 0.f
                                                : row                     ? inverses.y
                                                                          : inverses.x;
    }
  }
};

}  // namespace fusefield
