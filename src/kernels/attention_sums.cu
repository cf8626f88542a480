// Attention's first and second derivatives. Each is a sum of *terms*: a weight for each pair of a
// query and a key, times a row of one of the streamed matrices.
//
// For sums over keys, groups own queries. For sums over queries they own keys, and the queries are
// split among blocks, whose float32 parts the caller adds in a fixed order.
#include "fusefield/attention/problem.cuh"

namespace fusefield {

// p, its derivative along the drift, and for each the upstream gradient of the scaled score.
enum class Weight { p, moving_p, of_score, of_moving_score };

// `Place` 0 has the keys or queries, 1 the values or upstream gradients, and 2 the directions.
template <Weight W, int Place>
struct Term {
  static constexpr int place = Place;
  static constexpr bool pulls = W == Weight::of_score || W == Weight::of_moving_score;
  static constexpr bool drifts = W == Weight::moving_p || W == Weight::of_moving_score;

  DEVICE static float over_p(float pull, float drift, const Statistics& of_query) {
    const float pulled = pulls ? pull - of_query.mean_pull : 1.f;
    const float drifted = drifts ? drift - of_query.mean_drift : 1.f;
    return pulls && drifts ? pulled * drifted - of_query.covariance : pulled * drifted;
  }
};

template <typename A, bool OwnsKeys, typename Output, typename... Terms>
struct AttentionSums {
  static constexpr int min_blocks = A::min_blocks;
  using T = typename A::T;
  using Problem = typename A::Problem;
  using Scores = typename A::Scores;
  static constexpr int R = A::n_rows, n_terms = sizeof...(Terms);
  static constexpr bool pulls = (Terms::pulls || ...), drifts = (Terms::drifts || ...);
  static constexpr bool has_directions = drifts || ((Terms::place == 2) || ...);
  static constexpr int n_statistics = drifts ? 5 : 3;
  // A stage of queries also has their statistics, and the keys that each has chosen of each
  // group's.
  static constexpr int statistics_offset = A::key_bytes * (1 + has_directions) + A::value_bytes;
  static constexpr int choices_offset = statistics_offset + 4 * R * Statistics::count;
  static constexpr int stage_bytes = choices_offset + 16 * R;

  using Totals = Sums<greater(A::key_size, A::value_size)>[n_terms];

  struct Args {
    Output *first, *second, *third;  // one for each term
    const float* longest;            // the length of the longest finite row of k, v, g and u
    i64 n_splits;
    Problem problem;
  };

  DEVICE static void run(const Args& args) {
    const Problem& problem = args.problem;
    const i64 n_own = OwnsKeys ? problem.k.n_rows : problem.q.n_rows;
    // Neighbouring blocks read the same queries, and so find them in the cache.
    Owner owner(blockIdx.x, n_own);
    const i64 part = owner.set;
    if (part >= problem.n_sets * args.n_splits) return;
    owner.set = part / args.n_splits;
    float scales[n_terms];
    for_each_term([&](auto term, int k) { scales[k] = scale_of(term, args); });
    Totals totals = {};
    if constexpr (OwnsKeys) {
      over_queries(problem, owner, part % args.n_splits, args.n_splits, scales, totals);
    } else {
      over_keys(problem, owner, scales, totals);
    }

    owner.set = part;
    for_each_term([&](auto term, int k) {
      const float factor = (term.pulls ? problem.scale : 1.f) / scales[k];
      owner.store(k == 0   ? args.first
                  : k == 1 ? args.second
                           : args.third,
                  n_own, total_of(term, totals[k]), {factor, factor});
    });
  }

 private:
  template <typename Visit>
  DEVICE static void for_each_term(Visit visit) {
    int k = 0;
    (visit(Terms{}, k++), ...);
  }

  template <typename Own, typename Total>
  DEVICE static auto& total_of(Own, Total& total) {
    return total.template columns_from<Own::place == 1 ? A::value_size : A::key_size>(0);
  }

  // The power of two that brings a bound on the term's weights to the top of float16's range.
  template <typename Own>
  DEVICE static float scale_of(Own, const Args& args) {
    if (!is_same<T, half>) return 1.f;
    const float* longest = args.longest;
    const float pull = Own::pulls ? 2 * longest[1] * longest[2] : 1.f;
    const float drift = Own::drifts ? 4 * args.problem.scale * longest[0] * longest[3] : 1.f;
    return power_of_two(14 - greater(exponent_of(magnitude_bits(pull * drift)), -80));
  }

  // Adds a tile's terms. `of_query(v)` gives the statistics for the thread's value number v.
  template <typename OfQuery>
  DEVICE static void add(const Problem& problem, Scores& scores, const Scores& pull,
                         const Scores& drift, char* stage, const float (&scales)[n_terms],
                         Totals& totals, OfQuery of_query) {
    Operand<R> weights[n_terms];
#pragma unroll
    for (int i = 0; i < scores.n_pairs; ++i) {
      float pairs[n_terms][2];
#pragma unroll
      for (int v = 2 * i; v < 2 * i + 2; ++v) {
        const Statistics known = of_query(v);
        const float p =
            problem.exponential(scores.values[v] - known.largest_score) * known.inverse_sum;
        for_each_term([&](auto term, int k) {
          pairs[k][v % 2] =
              p * scales[k] * term.over_p(pull.values[v], problem.scale * drift.values[v], known);
        });
      }
#pragma unroll
      for (int k = 0; k < n_terms; ++k) weights[k].pairs[i] = pack<T>(pairs[k][0], pairs[k][1]);
    }
    for_each_term([&](auto term, int k) {
      multiply<T, true, true>(total_of(term, totals[k]), weights[k], {tile_at(stage, term.place)});
    });
  }

  DEVICE static char* tile_at(char* stage, int place) {
    return stage + (place > 0) * A::key_bytes + (place > 1) * A::value_bytes;
  }

  template <typename Read>
  DEVICE static Statistics statistics(Read read) {
    return {read(0), read(1), pulls ? read(2) : 0.f, drifts ? read(3) : 0.f,
            pulls && drifts ? read(4) : 0.f};
  }

  DEVICE static void over_keys(const Problem& problem, const Owner& owner,
                               const float (&scales)[n_terms], Totals& totals) {
    auto q = owner.load<A::key_size>(problem.q);
    auto g = pulls ? owner.load<A::value_size>(problem.g) : Operand<A::value_size>{};
    auto u = drifts ? owner.load<A::key_size>(problem.u) : Operand<A::key_size>{};
    Statistics own[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      own[row] =
          statistics([&](int n) { return *problem.statistic(n, owner.set, owner.row(row)); });
    }
    typename A::Keys tiles(problem, owner.set);
    tiles.for_each([&](char* keys, i64 first_key) {
      Scores scores = A::scores(problem, owner, q, keys, first_key);
      const Scores pull = pulls ? A::products(g, tile_at(keys, 1)) : Scores{};
      const Scores drift = drifts ? A::products(u, keys) : Scores{};
      add(problem, scores, pull, drift, keys, scales, totals,
          [&](int v) { return own[v / 2 % 2]; });
    });
    tiles.finish();
  }

  DEVICE static void over_queries(const Problem& problem, const Owner& owner, i64 split,
                                  i64 n_splits, const float (&scales)[n_terms], Totals& totals) {
    auto k = owner.load<A::key_size>(problem.k);
    auto v = pulls ? owner.load<A::value_size>(problem.v) : Operand<A::value_size>{};
    const auto choices = [&](char* stage) {
      return reinterpret_cast<u64*>(stage + choices_offset) + group_index() * R;
    };
    const auto fill = [&](char* stage, i64 first) {
      start_tile_copy<R, A::key_size>(tile_at(stage, 0), problem.q, owner.set, first);
      start_tile_copy<R, A::value_size>(tile_at(stage, 1), problem.g, owner.set, first);
      if (has_directions) {
        start_tile_copy<R, A::key_size>(tile_at(stage, 2), problem.u, owner.set, first);
      }
      if (const int piece = threadIdx.x; piece < n_statistics * R / 4) {
        start_copy_of_16_bytes(stage + statistics_offset + 16 * piece,
                               problem.statistic(4 * piece / R, owner.set, first + 4 * piece % R));
      }
      if constexpr (A::top_k > 0) {
        u64* own = choices(stage);
        if (const int query = threadIdx.x % group_threads; query < R) {
          own[query] = problem.chosen_bits(owner.set, first + query, owner.first_row, 0, 1);
        }
      }
    };
    const auto use = [&](char* stage, i64) {
      Scores scores = A::products(k, tile_at(stage, 0));
      if constexpr (A::top_k > 0) {
        const u64* chosen = choices(stage);
#pragma unroll
        for (int n = 0; n < scores.n_values; ++n) {
          if (!(chosen[column_of_value(n)] >> row_of_pair(n / 2) & 1))
            scores.values[n] = -infinity();
        }
      }
      const Scores pull = pulls ? A::products(v, tile_at(stage, 1)) : Scores{};
      const Scores drift = drifts ? A::products(k, tile_at(stage, 2)) : Scores{};
      const auto* planes = reinterpret_cast<const Vector<float, 2>*>(stage + statistics_offset);
      add(problem, scores, pull, drift, stage, scales, totals, [&](int n) {
        return statistics(
            [&](int plane) { return planes[(plane * R + column_of_pair(n / 2)) / 2][n % 2]; });
      });
    };
    const i64 n_tiles = ceil_div<i64>(problem.q.n_rows, R);
    stream<R, A::n_stages, stage_bytes>(n_tiles * split / n_splits * R,
                                        n_tiles * (split + 1) / n_splits * R, fill, use);
  }
};

}  // namespace fusefield
