// A softmax that takes its scores a tile at a time, for a thread's two queries.
#pragma once

#include "fusefield/attention/problem.cuh"

namespace fusefield {

// A score's weight is 2^(rate * (score - largest) + Exponent), and the rates are above zero.
template <int ValueSize, int Exponent = 0>
class RunningSoftmax {
 public:
  Sums<ValueSize> totals = {};          // the caller adds weights times values
  float largest[2] = {-3e38f, -3e38f};  // finite, since a tile may have no key that counts

  DEVICE RunningSoftmax(float first_rate, float second_rate) : rates_{first_rate, second_rate} {}

  // Turns scores into weights, and brings all earlier ones to their scale.
  template <int Rows>
  DEVICE void exponentiate(Sums<Rows>& scores) {
    float fading[2];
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
      sums_[row] *= fading[row];
    }
#pragma unroll
    for (int v = 0; v < totals.n_values; ++v) totals.values[v] *= fading[v / 2 % 2];
#pragma unroll
    for (int v = 0; v < scores.n_values; ++v) {
      const int row = v / 2 % 2;
      scores.values[v] = fast_exp2(fmaf(scores.values[v] - largest[row], rates_[row], Exponent));
      sums_[row] += scores.values[v];
    }
  }

  DEVICE Pair inverse_sums() const { return {1 / sum_of_row(sums_[0]), 1 / sum_of_row(sums_[1])}; }

 private:
  const float rates_[2];
  float sums_[2] = {};
};

}  // namespace fusefield
