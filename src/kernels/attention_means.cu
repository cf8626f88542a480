// Each query's means under its softmax, which derivatives need. Groups own queries.
#include "fusefield/attention/query_tiles.cuh"

namespace fusefield {

// It writes tiles of `QueryRows`, and for a second derivative also the planes of `means`.
template <typename A, int QueryRows, bool IsSecond>
struct AttentionMeans {
  static constexpr int min_blocks = A::min_blocks;
  using T = typename A::T;
  using Tiles = QueryTiles<A, QueryRows, IsSecond>;

  struct Args {
    Matrices<T> results;
    typename A::Problem problem;
  };

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    Tiles tiles;
    if constexpr (IsSecond) {
      typename A::Keys keys(problem);
      problem.for_each_owner([&](const Owner& owner) { over_keys(problem, owner, keys, tiles); });
    } else {
      problem.for_each_owner([&](const Owner& owner) {
        Statistics known[2];
        problem.template recall<2>(owner, known);
        prepare_first_derivative(tiles, problem, owner, owner.load<A::key_size>(problem.q),
                                 owner.load<A::value_size>(problem.g), args.results, known);
      });
    }
    tiles.finish(problem);
  }

 private:
  DEVICE static void over_keys(const typename A::Problem& problem, const Owner& owner,
                               typename A::Keys& keys, Tiles& tiles) {
    Held<A::key_size> q(keys.end()), u(keys.end() + A::n_groups * q.bytes);
    Held<A::value_size> g(keys.end() + 2 * A::n_groups * q.bytes);
    Statistics known[2];
    problem.template recall<2>(owner, known);
    const auto queries = problem.template load<A::key_size>(problem.q, owner);
    const auto upstream = problem.template load<A::value_size>(problem.g, owner);
    const auto directions = problem.template load<A::key_size>(problem.u, owner);
    q.take(queries), g.take(upstream), u.take(directions);
    tiles.template write<0>(problem, owner, queries);
    tiles.template write<1>(problem, owner, upstream);
    tiles.template write<2>(problem, owner, directions);

    float pulls[2] = {}, drifts[2] = {}, both[2] = {};
    keys.for_each([&](char* tile, int number) {
      typename A::Scores scores, pull, drift;
      q.template start<T>(scores, tile);
      g.template start<T>(pull, A::matrix_at(tile, 1));
      u.template start<T>(drift, tile);
      finish<0>(scores, pull, drift);
      A::mask(scores, problem, owner, number);
#pragma unroll
      for (int v = 0; v < scores.n_values; ++v) {
        const int row = v / 2 % 2;
        const float weight = problem.weight(scores.values[v], known[row]);
        const float moved = weight * drift.values[v];
        pulls[row] += weight * pull.values[v], drifts[row] += moved;
        both[row] += moved * pull.values[v];
      }
    });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto mean = [](float sum) { return sum_of_row(sum) / (1 << A::weight_exponent); };
      Statistics& own = known[row];
      own.mean_pull = mean(pulls[row]), own.mean_drift = problem.scale * mean(drifts[row]);
      own.covariance = problem.scale * mean(both[row]) - own.mean_pull * own.mean_drift;
      problem.note(2, owner, row, own.mean_pull);
      problem.note(3, owner, row, own.mean_drift);
      problem.note(4, owner, row, own.covariance);
    }
    tiles.write(problem, owner, known);
  }
};

}  // namespace fusefield
