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
    typename A::Keys keys(problem);
    Held<A::key_size> q(keys.end());
    problem.for_each_owner([&](const Owner& owner) {
      q.take(problem.template load<A::key_size>(problem.q, owner));
      RunningSoftmax<A::value_size> softmax(problem.rate(), problem.rate());
      softmax.template attend<A, T>(problem, owner, q, keys,
                                    [](const typename A::Scores& all) { return rounded<T>(all); });
      const Pair sums = softmax.sums();
      owner.store(args.results, problem.q.n_rows, softmax.totals,
                  {fast_reciprocal(sums.x), fast_reciprocal(sums.y)});
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float log_weight = A::weight_exponent - fast_log2(row ? sums.y : sums.x);
        problem.note(0, owner, row, softmax.largest[row]);
        problem.note(1, owner, row, owner.row(row) < problem.q.n_rows ? log_weight : -infinity());
      }
    });
  }
};

}  // namespace fusefield
