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
  DEVICE void attend(const typename A::Problem& problem, const Owner& owner, Held<A::key_size>& q,
                     typename A::Keys& keys, Round round) {
    keys.for_each([&](char* tile, int number) {
      typename A::Scores scores;
      q.template start<Element>(scores, tile);
      finish<0>(scores);
      A::mask(scores, problem, owner, number);
      exponentiate(scores);
      auto weights = round(scores);
      settle(totals);
      start_sum<Element>(totals, weights, A::matrix_at(tile, 1));
      finish<0>(totals);
    });
  }

  DEVICE Pair sums() const { return {sum_of_row(sums_[0]), sum_of_row(sums_[1])}; }

 private:
  // Turns scores into weights, and brings all earlier ones to their scale.
  template <int Rows>
  DEVICE void exponentiate(Sums<Rows>& scores) {
    float fading[2], shifts[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = largest[row];
#pragma unroll
      for (int v = 2 * row; v < scores.n_values; v += 4) {
        most = fmaxf(most, fmaxf(scores.values[v], scores.values[v + 1]));
      }
      most = largest_of_row(most);
      fading[row] = fast_exp2((largest[row] - most) * rates_[row]);
      largest[row] = most;
      shifts[row] = most * rates_[row];
      sums_[row] *= fading[row];
    }
    // A larger shift would lose digits to its rounding.
    if (fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > 256) {
#pragma unroll
      for (int v = 0; v < scores.n_values; ++v) scores.values[v] -= largest[v / 2 % 2];
      shifts[0] = shifts[1] = 0;
    }
#pragma unroll
    for (int v = 0; v < totals.n_values; ++v) totals.values[v] *= fading[v / 2 % 2];
#pragma unroll
    for (int v = 0; v < scores.n_values; ++v) {
      const int row = v / 2 % 2;
      scores.values[v] = fast_exp2(fmaf(scores.values[v], rates_[row], Exponent - shifts[row]));
      sums_[row] += scores.values[v];
    }
  }

  const float rates_[2];
  float sums_[2] = {};
};

}  // namespace fusefield
