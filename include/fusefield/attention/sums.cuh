// Attention's first and second derivatives. Each is a sum of *terms*: a weight for each pair of a
// query and a key, times a row of one of the streamed matrices.
#pragma once

#include "fusefield/attention/problem.cuh"

namespace fusefield {

// p, its derivative along the drift, and for each the upstream gradient of the scaled score.
enum class Weight { p, moving_p, of_score, of_moving_score };

// `Place` is as for `matrix_at`.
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

template <typename Output>
struct Outputs {
  Output *first, *second, *third;  // one for each term
};

// The sums of a group's own rows.
template <typename A, typename... Terms>
class TermSums {
  using T = typename A::T;
  using Scores = typename A::Scores;
  static constexpr int n_terms = sizeof...(Terms), n_plain_terms = (Terms::is_plain + ...);

 public:
  static constexpr bool pulls = (Terms::pulls || ...), drifts = (Terms::drifts || ...);

  Scores scores, pull, drift;  // the caller starts those that the terms need, in this order

  // The pairs bound the squared lengths of g and of u, for each of the thread's rows.
  DEVICE TermSums(const typename A::Problem& problem, Pair of_g, Pair of_u) : problem_(problem) {
    for_each_term([&](auto term, int k) {
      units_[k][0] = unit_of(term, of_g.x, of_u.x), units_[k][1] = unit_of(term, of_g.y, of_u.y);
      total(term, k) = {};
      settle(total(term, k));
    });
  }

  // The same bounds for all rows.
  DEVICE TermSums(const typename A::Problem& problem, float of_g, float of_u)
      : TermSums(problem, Pair{of_g, of_g}, Pair{of_u, of_u}) {
    for_each_term([&](auto, int k) { units_[k][1] = units_[k][0]; });
  }

  // `of_query(v)` gives the statistics for the thread's value number v.
  template <typename Mask, typename OfQuery>
  DEVICE void add(char* tile, Mask mask, OfQuery of_query) {
    constexpr bool interleaves = A::interleaves;
    finish<interleaves ? pulls + drifts : 0>(scores);
    if (!interleaves) settle_later_products();
    mask(scores);
#pragma unroll
    for (int v = 0; v < scores.n_values; ++v) {
      scores.values[v] = problem_.weight(scores.values[v], of_query(v));
    }
    Operand<A::n_rows> weights[n_terms];
    const auto add_terms = [&](auto is_chosen) {
      for_each_term([&](auto term, int k) {
        if (is_chosen(term)) weights[k] = weights_of(term, k, of_query);
      });
      for_each_term([&](auto term, int k) {
        if (!is_chosen(term)) return;
        start_sum<T>(total(term, k), weights[k], A::matrix_at(tile, term.place));
      });
    };
    if (interleaves) {
      settle(scores);
      add_terms([](auto term) { return term.is_plain; });
      if (pulls || drifts) finish<n_plain_terms>();
      settle_later_products();
    }
    add_terms([](auto term) { return !(interleaves && term.is_plain); });
    if (!A::overlaps) finish<0>();
  }

  template <typename Output>
  DEVICE void store(const Outputs<Output>& outputs, const Owner& owner, i64 n_rows) {
    finish<0>();
    for_each_term([&](auto term, int k) {
      const float factor = (term.pulls ? problem_.scale : 1.f) / (1 << A::weight_exponent);
      Output* const all[] = {outputs.first, outputs.second, outputs.third};
      settle(total(term, k));
      owner.store(all[k], n_rows, total(term, k),
                  {factor * fast_reciprocal(units_[k][0]), factor * fast_reciprocal(units_[k][1])});
    });
  }

 private:
  template <typename Visit>
  DEVICE static void for_each_term(Visit visit) {
    int k = 0;
    (visit(Terms{}, k++), ...);
  }

  // The power of two that brings a bound on the term's weights to the top of float16's range.
  template <typename Own>
  DEVICE float unit_of(Own, float g_squared, float u_squared) const {
    if (!is_same<T, half> || Own::is_plain) return 1.f;
    const float* longest = problem_.longest;
    const float pull = 2 * fast_sqrt(longest[1] * g_squared);
    const float drift = 4 * problem_.scale * fast_sqrt(longest[0] * u_squared);
    const float bound = (Own::pulls ? pull : 1.f) * (Own::drifts ? drift : 1.f);
    return power_of_two(-greater(exponent_of(magnitude_bits(bound)), -80));
  }

  template <typename Own>
  DEVICE auto& total(Own, int k) {
    return totals_[k].template columns_from<Own::place == 1 ? A::value_size : A::key_size>(0);
  }

  DEVICE void settle_later_products() {
    if (pulls) settle(pull);
    if (drifts) settle(drift);
  }

  // `scores` has become p, as `weight` gives it.
  template <typename Own, typename OfQuery>
  DEVICE Operand<A::n_rows> weights_of(Own, int k, OfQuery of_query) const {
    Scores weights = scores;
#pragma unroll
    for (int v = 0; v < (Own::is_plain ? 0 : scores.n_values); ++v) {
      const float pulled = pulls ? pull.values[v] : 0.f, drifted = drifts ? drift.values[v] : 0.f;
      weights.values[v] *=
          Own::over_p(pulled, drifted, of_query(v), problem_.scale, units_[k][v / 2 % 2]);
    }
    return rounded<T>(weights);
  }

  const typename A::Problem& problem_;
  float units_[n_terms][2];
  Sums<greater(A::key_size, A::value_size)> totals_[n_terms];
};

}  // namespace fusefield
