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
    if constexpr (IsSecond) {
      over_keys(args.problem);
    } else {
      from_results(args.problem, args.results);
    }
  }

 private:
  DEVICE static void from_results(const typename A::Problem& problem, const Matrices<T>& results) {
    LongestRow<T> longest;
    problem.for_each_owner([&](const typename A::Queries& owner) {
      const auto g = owner.template load<A::value_size>(problem.g);
      const Pair pulls = dot_rows<T>(g, owner.template load<A::value_size>(results));
      longest.offer(g);
      problem.note(2, owner, 0, pulls.x);
      problem.note(2, owner, 1, pulls.y);
    });
    longest.report(problem.longest + 2);
  }

  DEVICE static void over_keys(const typename A::Problem& problem) {
    typename A::Keys tiles(problem);
    Held<A::key_size> q(tiles.end()), u(tiles.end() + A::n_groups * q.bytes);
    Held<A::value_size> g(tiles.end() + 2 * A::n_groups * q.bytes);
    LongestRow<T> longest_g, longest_u;
    problem.for_each_owner([&](const typename A::Queries& owner) {
      const auto upstream = problem.template load<A::value_size>(problem.g, owner);
      const auto directions = problem.template load<A::key_size>(problem.u, owner);
      q.take(problem.template load<A::key_size>(problem.q, owner));
      g.take(upstream), u.take(directions);
      longest_g.offer(upstream), longest_u.offer(directions);
      Statistics known[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        known[row] = {*problem.statistic(0, owner.set, owner.row(row)),
                      *problem.statistic(1, owner.set, owner.row(row)) - A::weight_exponent};
      }
      float pulls[2] = {}, drifts[2] = {}, both[2] = {};
      tiles.for_each([&](char* keys, int number) {
        typename A::Scores scores, pull, drift;
        q.template start<T>(scores, keys);
        g.template start<T>(pull, keys + A::key_bytes);
        u.template start<T>(drift, keys);
        finish<0>(scores, pull, drift);
        tiles.midway();
        A::mask(scores, problem, owner, number);
#pragma unroll
        for (int v = 0; v < scores.n_values; ++v) {
          const int row = v / 2 % 2;
          const float p = problem.weight(scores.values[v], known[row]);
          const float moved = p * drift.values[v];
          pulls[row] += p * pull.values[v], drifts[row] += moved;
          both[row] += moved * pull.values[v];
        }
      });
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float pull = sum_of_row(pulls[row]), drift = sum_of_row(drifts[row]);
        const float covariance = sum_of_row(both[row]) - pull * drift;
        problem.note(2, owner, row, pull);
        problem.note(3, owner, row, problem.scale * drift);
        problem.note(4, owner, row, problem.scale * covariance);
      }
    });
    longest_g.report(problem.longest + 2);
    longest_u.report(problem.longest + 3);
  }
};

}  // namespace fusefield
