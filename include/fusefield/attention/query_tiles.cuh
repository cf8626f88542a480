// What sums over queries stream. A kernel whose groups own the queries writes it in passing.
#pragma once

#include "fusefield/attention/problem.cuh"

namespace fusefield {

// A tile has `Rows` queries, their upstream gradients, for a second derivative their directions,
// and their statistics in planes. With 0 rows there are none.
template <typename A, int Rows, bool IsSecond>
class QueryTiles {
  static constexpr int key_bytes = 2 * Rows * A::key_size, value_bytes = 2 * Rows * A::value_size;
  static constexpr int statistics_offset = key_bytes * (1 + IsSecond) + value_bytes;
  using Problem = typename A::Problem;

 public:
  static constexpr int bytes = statistics_offset + 4 * Rows * (IsSecond ? 5 : 3);

  DEVICE static char* tile_of(const Problem& problem, i64 set, i64 query) {
    return problem.query_tiles + u64(set * problem.n_padded_queries() + query) / Rows * bytes;
  }

  // Of the query of the thread's value number v.
  DEVICE static float statistic(const char* tile, int plane, int v) {
    const auto* pairs = reinterpret_cast<const Vector<float, 2>*>(tile + statistics_offset);
    const Vector<float, 2> pair = pairs[(plane * Rows + column_of_pair(v / 2)) / 2];
    return pair[v % 2];
  }

  // `Place` is as in a `Term`.
  template <int Place, int Columns>
  DEVICE void write(const Problem& problem, const Owner& owner, const Operand<Columns>& rows) {
    if constexpr (Rows > 0) {
      if constexpr (Place > 0) longest_[Place - 1].offer(rows);
      if (owner.first_row >= problem.n_padded_queries()) return;
      char* const tile = tile_of(problem, owner.set, owner.row(0));
      lay_out<Rows>(tile + (Place > 0) * key_bytes + (Place > 1) * value_bytes, owner, rows);
    }
  }

  DEVICE void write(const Problem& problem, const Owner& owner, const Statistics (&known)[2]) {
    if constexpr (Rows > 0) {
      if (owner.first_row >= problem.n_padded_queries() || threadIdx.x % 4) return;
      char* const tile = tile_of(problem, owner.set, owner.row(0));
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float* own =
            reinterpret_cast<float*>(tile + statistics_offset) + u32(owner.row(row)) % Rows;
        own[0] = known[row].largest_score, own[Rows] = known[row].log_weight;
        own[2 * Rows] = known[row].mean_pull;
        if (IsSecond) own[3 * Rows] = known[row].mean_drift, own[4 * Rows] = known[row].covariance;
      }
    }
  }

  DEVICE void finish(const Problem& problem) const {
    if (Rows > 0) longest_[0].report(problem.longest + 2);
    if (Rows > 0 && IsSecond) longest_[1].report(problem.longest + 3);
  }

 private:
  LongestRow<typename A::T> longest_[2];
};

// Completes and writes all that a first derivative needs. Its mean pull is g times the result.
template <typename Tiles, typename Problem, typename T, int KeySize, int ValueSize>
DEVICE void prepare_first_derivative(Tiles& tiles, const Problem& problem, const Owner& owner,
                                     const Operand<KeySize>& q, const Operand<ValueSize>& g,
                                     const Matrices<T>& results, Statistics (&known)[2]) {
  const Pair pulls = dot_rows<T>(g, problem.template load<ValueSize>(results, owner));
  known[0].mean_pull = pulls.x, known[1].mean_pull = pulls.y;
  tiles.template write<0>(problem, owner, q);
  tiles.template write<1>(problem, owner, g);
  tiles.write(problem, owner, known);
}

}  // namespace fusefield
