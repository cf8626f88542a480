// Sums over keys, which are derivatives by queries or upstream gradients. Groups own queries.
#include "fusefield/attention/query_tiles.cuh"
#include "fusefield/attention/sums.cuh"

namespace fusefield {

// For a first derivative it also writes tiles of `QueryRows`.
template <typename A, int QueryRows, typename Output, typename... Terms>
struct AttentionOverKeys {
  static constexpr int min_blocks = A::min_blocks;
  using T = typename A::T;
  using Totals = TermSums<A, Terms...>;
  static constexpr bool pulls = Totals::pulls, drifts = Totals::drifts;

  struct Args {
    Outputs<Output> outputs;
    Matrices<T> results;
    typename A::Problem problem;
  };

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    typename A::Keys keys(problem);
    QueryTiles<A, QueryRows, false> tiles;
    Held<A::key_size> q(keys.end()), u(keys.end() + A::n_groups * q.bytes);
    Held<A::value_size> g(keys.end() + (1 + drifts) * A::n_groups * q.bytes);
    problem.for_each_owner([&](const Owner& owner) {
      Statistics known[2];
      problem.template recall<drifts ? 5 : 2>(owner, known);
      const auto queries = problem.template load<A::key_size>(problem.q, owner);
      Operand<A::value_size> upstream = {};
      Operand<A::key_size> directions = {};
      if (pulls) upstream = problem.template load<A::value_size>(problem.g, owner);
      if (drifts) directions = problem.template load<A::key_size>(problem.u, owner);
      if (!drifts) {
        prepare_first_derivative(tiles, problem, owner, queries, upstream, args.results, known);
      }
      q.take(queries);
      if (pulls) g.take(upstream);
      if (drifts) u.take(directions);

      Totals totals(problem, dot_rows<T>(upstream, upstream), dot_rows<T>(directions, directions));
      keys.for_each([&](char* tile, int number) {
        q.template start<T>(totals.scores, tile);
        if (pulls) g.template start<T>(totals.pull, A::matrix_at(tile, 1));
        if (drifts) u.template start<T>(totals.drift, tile);
        totals.add(
            tile, [&](typename A::Scores& scores) { A::mask(scores, problem, owner, number); },
            [&](int v) { return known[v / 2 % 2]; });
      });
      totals.store(args.outputs, owner, problem.q.n_rows);
    });
    tiles.finish(problem);
  }
};

}  // namespace fusefield
