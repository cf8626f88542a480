// Attention's first and second derivatives. Each is a sum of *terms*: a weight for each pair of a
// query and a key, times a row of one of the streamed matrices.
//
// For sums over keys, groups own queries. For sums over queries they own keys, and the queries are
// split among blocks, whose float32 parts the caller adds in a fixed order.
#include "fusefield/attention/query_stream.cuh"

namespace fusefield {

// p, its derivative along the drift, and for each the upstream gradient of the scaled score.
enum class Weight { p, moving_p, of_score, of_moving_score };

// `Place` 0 has the keys or queries, 1 the values or upstream gradients, and 2 the directions.
template <Weight W, int Place>
struct Term {
  static constexpr int place = Place;
  static constexpr bool pulls = W == Weight::of_score || W == Weight::of_moving_score;
  static constexpr bool drifts = W == Weight::moving_p || W == Weight::of_moving_score;
  static constexpr bool is_plain = W == Weight::p;

  // Times `unit`, a power of two. `scale` turns the product with a direction into a drift.
  DEVICE static float over_p(float pull, float drift, const Statistics& known, float scale,
                             float unit) {
    const float pulled = fmaf(pull, unit, -unit * known.mean_pull);
    if (!drifts) return pulled;
    const float drifted = fmaf(drift, scale, -known.mean_drift);
    return pulls ? pulled * drifted - unit * known.covariance : unit * drifted;
  }
};

template <typename A, bool OwnsKeys, typename Output, typename... Terms>
struct AttentionSums {
  static constexpr int min_blocks = A::min_blocks;
  using T = typename A::T;
  using Problem = typename A::Problem;
  using Scores = typename A::Scores;
  static constexpr int n_terms = sizeof...(Terms), n_plain_terms = (Terms::is_plain + ...);
  static constexpr bool pulls = (Terms::pulls || ...), drifts = (Terms::drifts || ...);
  static constexpr bool has_directions = drifts || ((Terms::place == 2) || ...);

  struct Args {
    Output *first, *second, *third;  // one for each term
    Problem problem;
  };

  DEVICE static void run(const Args& args) {
    if constexpr (OwnsKeys) {
      over_queries(args);
    } else {
      over_keys(args);
    }
  }

 private:
  template <typename Visit>
  DEVICE static void for_each_term(Visit visit) {
    int k = 0;
    (visit(Terms{}, k++), ...);
  }

  DEVICE static char* tile_at(char* stage, int place) {
    return stage + (place > 0) * A::key_bytes + (place > 1) * A::value_bytes;
  }

  template <typename Read>
  DEVICE static Statistics statistics(Read read) {
    return {read(0), read(1), pulls ? read(2) : 0.f, drifts ? read(3) : 0.f,
            pulls && drifts ? read(4) : 0.f};
  }

  // The power of two that brings a bound on the term's weights to the top of float16's range.
  template <typename Own>
  DEVICE static float unit_of(Own, const Problem& problem) {
    if (!is_same<T, half> || Own::is_plain) return 1.f;
    const auto length = [&](int number) { return fast_sqrt(problem.longest[number]); };
    const float pull = Own::pulls ? 2 * length(1) * length(2) : 1.f;
    const float drift = Own::drifts ? 4 * problem.scale * length(0) * length(3) : 1.f;
    return power_of_two(-greater(exponent_of(magnitude_bits(pull * drift)), -80));
  }

  // The sums of a group's own rows.
  class Totals {
   public:
    Scores scores, pull, drift;  // the caller starts those that the terms need, in this order

    DEVICE explicit Totals(const Problem& problem) : problem_(problem) {
      for_each_term([&](auto term, int k) {
        units_[k] = unit_of(term, problem);
        total(term, k) = {};
        settle(total(term, k));
      });
    }

    // Each step works on one product's result while the tensor cores make the next.
    // `of_query(v)` gives the statistics for the thread's value number v.
    template <typename Stream, typename Mask, typename OfQuery>
    DEVICE void add(Stream& stream, char* stage, Mask mask, OfQuery of_query) {
      finish<pulls + drifts>(scores);
      if (!(A::mode & 4)) stream.midway();
      mask(scores);
#pragma unroll
      for (int v = 0; v < scores.n_values; ++v) {
        scores.values[v] = problem_.weight(scores.values[v], of_query(v));
      }
      settle(scores);
      if (A::mode & 4) stream.midway();
      for_each_term([&](auto term, int k) {
        if (term.is_plain) start(term, k, scores, stage);
      });
      if (pulls || drifts) finish<n_plain_terms>();
      if (pulls) settle(pull);
      if (drifts) settle(drift);
      for_each_term([&](auto term, int k) {
        if (term.is_plain) return;
        Scores weights;
#pragma unroll
        for (int v = 0; v < scores.n_values; ++v) {
          weights.values[v] =
              scores.values[v] * term.over_p(pulls ? pull.values[v] : 0.f,
                                             drifts ? drift.values[v] : 0.f, of_query(v),
                                             problem_.scale, units_[k]);
        }
        start(term, k, weights, stage);
      });
      if (!A::overlaps) finish<0>();
    }

    template <typename AnyOwner>
    DEVICE void store(const Args& args, const AnyOwner& owner, i64 n_rows) {
      finish<0>();
      for_each_term([&](auto term, int k) {
        const float factor =
            (term.pulls ? problem_.scale : 1.f) / (units_[k] * (1 << A::weight_exponent));
        Output* const outputs[] = {args.first, args.second, args.third};
        settle(total(term, k));
        owner.store(outputs[k], n_rows, total(term, k), {factor, factor});
      });
    }

   private:
    template <typename Own>
    DEVICE auto& total(Own, int k) {
      return totals_[k].template columns_from<Own::place == 1 ? A::value_size : A::key_size>(0);
    }

    template <typename Own>
    DEVICE void start(Own term, int k, const Scores& weights, char* stage) {
      auto operand = rounded<T>(weights);
      start_sum<T>(total(term, k), operand, tile_at(stage, term.place));
    }

    const Problem& problem_;
    float units_[n_terms];
    Sums<greater(A::key_size, A::value_size)> totals_[n_terms];
  };

  DEVICE static void over_keys(const Args& args) {
    const Problem& problem = args.problem;
    typename A::Keys tiles(problem);
    Held<A::key_size> q(tiles.end()), u(tiles.end() + A::n_groups * q.bytes);
    Held<A::value_size> g(tiles.end() + (1 + drifts) * A::n_groups * q.bytes);
    problem.for_each_owner([&](const typename A::Queries& owner) {
      Statistics own[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        own[row] =
            statistics([&](int n) { return *problem.statistic(n, owner.set, owner.row(row)); });
      }
      // All loads are under way before the first is needed.
      const auto queries = problem.template load<A::key_size>(problem.q, owner);
      Operand<A::value_size> upstream;
      Operand<A::key_size> directions;
      if (pulls) upstream = problem.template load<A::value_size>(problem.g, owner);
      if (drifts) directions = problem.template load<A::key_size>(problem.u, owner);
      q.take(queries);
      if (pulls) g.take(upstream);
      if (drifts) u.take(directions);
      Totals totals(problem);
      tiles.for_each([&](char* keys, int number) {
        q.template start<T>(totals.scores, keys);
        if (pulls) g.template start<T>(totals.pull, tile_at(keys, 1));
        if (drifts) u.template start<T>(totals.drift, keys);
        totals.add(
            tiles, keys, [&](Scores& scores) { A::mask(scores, problem, owner, number); },
            [&](int v) { return own[v / 2 % 2]; });
      });
      totals.store(args, owner, problem.q.n_rows);
    });
  }

  DEVICE static void over_queries(const Args& args) {
    const Problem& problem = args.problem;
    // Neighbouring blocks read the same queries, and so find them in the cache.
    const u32 per_part = ceil_div<i64>(problem.k.n_rows, A::owned_rows);
    const u32 part = blockIdx.x / per_part, n_splits = problem.n_splits;
    const Owner<false> owner{
        part / n_splits, blockIdx.x % per_part * i64(A::owned_rows) + group_index() * tile_rows};
    QueryStream<A, has_directions, drifts ? 5 : 3> queries(problem, owner, part % n_splits);
    Held<A::key_size> k(queries.end());
    Held<A::value_size> v(queries.end() + A::n_groups * k.bytes);
    k.take(owner.load<A::key_size>(problem.k));
    if (pulls) v.take(owner.load<A::value_size>(problem.v));
    Totals totals(problem);
    queries.for_each(
        [&](char* stage) {
          k.template start<T>(totals.scores, tile_at(stage, 0));
          if (pulls) v.template start<T>(totals.pull, tile_at(stage, 1));
          if (drifts) k.template start<T>(totals.drift, tile_at(stage, 2));
        },
        [&](char* stage) {
          totals.add(
              queries, stage, [&](Scores& scores) { queries.mask(scores, stage); },
              [&](int n) {
                return statistics([&](int plane) { return queries.statistic(stage, plane, n); });
              });
        });
    totals.store(args, Owner<false>{part, owner.first_row}, problem.k.n_rows);
  }
};

}  // namespace fusefield
