// Finds each query's best keys, exactly. Groups own queries, and go through the keys twice: for
// the best scores, and then for the keys that have them. Ties go to the lower index.
#include "fusefield/attention/problem.cuh"

namespace fusefield {

template <typename A>
struct AttentionChoose {
  static constexpr int min_blocks = A::min_blocks;
  static constexpr int K = A::top_k;

  struct Args {
    typename A::Problem problem;
  };

  // In falling order.
  struct Best {
    float scores[K];

    DEVICE void offer(float score) {
#pragma unroll
      for (int i = 0; i < K; ++i) {
        const float kept = scores[i];
        scores[i] = fmaxf(kept, score), score = fminf(kept, score);
      }
    }

    DEVICE void join_row() {
#pragma unroll 1
      for (int step = 1; step < 4; step *= 2) {
        const Best own = *this;
#pragma unroll
        for (int i = 0; i < K; ++i) offer(__shfl_xor_sync(all_lanes, own.scores[i], step));
      }
    }
  };

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    typename A::Keys tiles(problem, A::key_bytes);
    Held<A::key_size> q(tiles.end());
    problem.for_each_owner([&](const Owner& owner) {
      q.take(problem.template load<A::key_size>(problem.q, owner));
      choose(problem, owner, q, tiles);
    });
  }

  DEVICE static void choose(const typename A::Problem& problem, const Owner& owner,
                            Held<A::key_size>& q, typename A::Keys& tiles) {
    // NaN is chosen first, so that it shows in the result.
    const auto scores_of = [&](char* keys, int number) {
      typename A::Scores scores;
      q.template start<typename A::T>(scores, keys);
      finish<0>(scores);
      A::template mask<false>(scores, problem, owner, number);
#pragma unroll
      for (float& score : scores.values) score = fminf(score, infinity());
      return scores;
    };

    Best best[2];
#pragma unroll
    for (int i = 0; i < 2 * K; ++i) best[i % 2].scores[i / 2] = -infinity();
    tiles.for_each([&](char* keys, int number) {
      const auto scores = scores_of(keys, number);
#pragma unroll
      for (int v = 0; v < scores.n_values; ++v) best[v / 2 % 2].offer(scores.values[v]);
    });
    float lowest[2];
    int n_tied[2] = {}, n_found[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      best[row].join_row();
      lowest[row] = best[row].scores[K - 1];
#pragma unroll
      for (int i = 0; i < K; ++i) n_tied[row] += best[row].scores[i] == lowest[row];
    }

    tiles.for_each([&](char* keys, int number) {
      const auto scores = scores_of(keys, number);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        u64 above = 0, tied = 0;
#pragma unroll
        for (int i = 0; i < scores.n_values / 2; ++i) {
          const float score = scores.values[i / 2 * 4 + 2 * row + i % 2];
          above |= u64(score > lowest[row]) << (i / 2 * 8 + i % 2);
          tied |= u64(score == lowest[row]) << (i / 2 * 8 + i % 2);
        }
        above = union_of_row(above << column_of_pair(0));
        tied = union_of_row(tied << column_of_pair(0));
        for (; tied && n_tied[row]; tied &= tied - 1, --n_tied[row]) above |= tied & -tied;
        if (threadIdx.x % 4 || owner.row(row) >= problem.q.n_rows) continue;
        int* chosen = problem.chosen + (owner.set * problem.q.n_rows + owner.row(row)) * K;
        for (; above && n_found[row] < K; above &= above - 1) {
          chosen[n_found[row]++] = number * A::n_rows + __ffsll(above) - 1;
        }
      }
    });
  }
};

}  // namespace fusefield
