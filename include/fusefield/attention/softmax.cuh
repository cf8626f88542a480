// A softmax that takes its scores a tile at a time, for a thread's two queries.
#pragma once

#include "fusefield/attention/problem.cuh"

namespace fusefield {

// A score's weight is 2^(rate * (score - largest) + Exponent), and the rates are above zero.
template <int ValueSize, int Exponent = 0>
class RunningSoftmax {
 public:
  Sums<ValueSize> totals = {};          // of weights times values
  float largest[2] = {-3e38f, -3e38f};  // finite, since a tile may have no key that counts

  DEVICE RunningSoftmax(float first_rate, float second_rate) : rates_{first_rate, second_rate} {}

  // Takes all keys. `round` makes an operand of `Element`s from a tile's weights.
  template <typename A, typename Element, typename Round>
  DEVICE void attend(const typename A::Problem& problem, const typename A::Queries& owner,
                     Held<A::key_size>& q, typename A::Keys& keys, Round round) {
    typename A::Scores scores;
    decltype(round(scores)) weights;
    char* values;
    const auto add_weighted_values = [&] {
#pragma unroll
      for (int v = 0; v < totals.n_values; ++v) totals.values[v] *= fading_[v / 2 % 2];
      settle(totals);
      start_sum<Element>(totals, weights, values);
    };
    if constexpr (A::overlaps && (!(A::mode & 1) || (A::mode & 8))) {
      char* tile = keys.next();
      q.template start<Element>(scores, tile);
      finish<0>(scores);
      keys.midway();
      A::mask(scores, problem, owner, 0);
      exponentiate<A::mode & 2>(scores);
#pragma unroll 1
      for (int number = 1; number < keys.n_tiles; ++number) {
        finish<0>(totals, scores);
        weights = round(scores);
        values = tile + A::key_bytes;
        tile = keys.next();
        q.template start<Element>(scores, tile);
        add_weighted_values();
        finish<1>(scores);
        keys.midway();
        A::mask(scores, problem, owner, number);
        exponentiate<A::mode & 2>(scores);
        settle(scores);
      }
      finish<0>(totals, scores);
      weights = round(scores);
      values = tile + A::key_bytes;
      add_weighted_values();
    } else {
      keys.for_each([&](char* tile, int number) {
        q.template start<Element>(scores, tile);
        if (!(A::mode & 4)) finish<1>(totals), keys.midway();
        finish<0>(scores, totals);
        if (A::mode & 4) keys.midway();
        A::mask(scores, problem, owner, number);
        exponentiate<A::mode & 2>(scores);
        weights = round(scores);
        values = tile + A::key_bytes;
        add_weighted_values();
        if (!A::overlaps) finish<0>();
      });
    }
    finish<0>(totals);
  }

  DEVICE Pair sums() const { return {sum_of_row(sums_[0]), sum_of_row(sums_[1])}; }

 private:
  // Turns scores into weights, and finds the factor that brings earlier ones to their scale.
  template <int Fma, int Rows>
  DEVICE void exponentiate(Sums<Rows>& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = largest[row];
#pragma unroll
      for (int v = 2 * row; v < scores.n_values; v += 4) {
        most = fmaxf(most, fmaxf(scores.values[v], scores.values[v + 1]));
      }
      most = largest_of_row(most);
      fading_[row] = fast_exp2((largest[row] - most) * rates_[row]);
      largest[row] = most;
      sums_[row] *= fading_[row];
    }
#pragma unroll
    for (int v = 0; v < scores.n_values; ++v) {
      const int row = v / 2 % 2;
      if (Fma)
        scores.values[v] =
            fast_exp2(fmaf(scores.values[v], rates_[row], Exponent - largest[row] * rates_[row]));
      else
        scores.values[v] = fast_exp2(fmaf(scores.values[v] - largest[row], rates_[row], Exponent));
      sums_[row] += scores.values[v];
    }
  }

  const float rates_[2];
  float sums_[2] = {}, fading_[2];
};

}  // namespace fusefield
