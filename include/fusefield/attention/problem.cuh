// What all attention kernels share. For one query and each key,
//   score = q . k, and p = softmax(scale * score);
//   pull = g . v, where g is the upstream gradient of the query's result;
//   drift = scale * u . k, where u is the direction of a second derivative by the query.
#pragma once

#include "fusefield/attention/streams.cuh"
#include "fusefield/ptx/math.cuh"

namespace fusefield {

// What is known of each query, in planes. A set's queries are padded to whole blocks.
struct Statistics {
  static constexpr int count = 5;
  float largest_score, inverse_sum;         // the second is zero for padding
  float mean_pull, mean_drift, covariance;  // all under p
};

template <typename Storage, int KeySize, int ValueSize, int TopK, int Rows, int Stages,
          int MinBlocks>
struct Attention {
  using T = Storage;
  using Scores = Sums<Rows>;
  static constexpr int key_size = KeySize, value_size = ValueSize, top_k = TopK;
  static constexpr int n_rows = Rows, n_stages = Stages, min_blocks = MinBlocks;
  // Where a stage has its keys or queries, its values or upstream gradients, and its directions.
  static constexpr int key_bytes = 2 * Rows * KeySize, value_bytes = 2 * Rows * ValueSize;

  // A kernel leaves those pointers unset that it does not need.
  struct Problem {
    Matrices<T> q, k, v, g, u;
    float* normalisers;  // the first two planes of `Statistics`
    float* means;        // the others
    int* chosen;         // [set][query][TopK]: its keys
    i64 n_sets;
    float scale;  // above zero

    DEVICE i64 n_padded_queries() const { return ceil_div<i64>(q.n_rows, owned_rows) * owned_rows; }

    DEVICE float* statistic(int number, i64 set, i64 query) const {
      const i64 plane = number < 2 ? number : number - 2;
      return (number < 2 ? normalisers : means) + (plane * n_sets + set) * n_padded_queries() +
             query;
    }

    DEVICE float exponential(float difference) const {
      return fast_exp2(difference * (scale * 1.4426950408889634f));
    }

    // A bit for each of the 64 keys from `first_key` on that the query has chosen, as far as every
    // `step`-th of its choices tells.
    DEVICE u64 chosen_bits(i64 set, i64 query, i64 first_key, int first, int step) const {
      const int* own = chosen + (set * q.n_rows + lesser(query, q.n_rows - 1)) * TopK;
      u64 bits = 0;
      for (int i = first; i < TopK; i += step) {
        const u64 place = own[i] - first_key;
        if (place < 64) bits |= u64(1) << place;
      }
      return bits;
    }
  };

  // Calls use(keys, values, first key) for each tile.
  template <bool WithValues, typename Use>
  DEVICE static void stream_keys(const Problem& problem, i64 set, Use use) {
    stream<Rows, Stages, key_bytes + value_bytes>(
        0, problem.k.n_rows,
        [&](char* stage, i64 first) {
          start_tile_copy<Rows, KeySize>(stage, problem.k, set, first);
          if (WithValues)
            start_tile_copy<Rows, ValueSize>(stage + key_bytes, problem.v, set, first);
        },
        [&](char* stage, i64 first) {
          use(Blocked<Rows>{stage}, Blocked<Rows>{stage + key_bytes}, first);
        });
  }

  template <int Columns>
  DEVICE static Scores products(Operand<Columns>& own, Blocked<Rows> streamed) {
    Scores scores;
    multiply<T, false, false>(scores, own, streamed);
    return scores;
  }

  // Of owned queries. Keys that are past the end, or with `IsChosen` not chosen, get -Inf.
  template <bool IsChosen = (TopK > 0)>
  DEVICE static Scores scores(const Problem& problem, const Owner& owner, Operand<KeySize>& q,
                              Blocked<Rows> keys, i64 first_key) {
    Scores all = products(q, keys);
    const i64 n_left = problem.k.n_rows - first_key;
    if (!IsChosen && n_left >= Rows) return all;
    u64 counted[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      counted[row] = IsChosen ? union_of_row(problem.chosen_bits(owner.set, owner.row(row),
                                                                 first_key, threadIdx.x % 4, 4))
                              : (u64(1) << n_left) - 1;
      counted[row] >>= column_of_pair(0);
    }
#pragma unroll
    for (int v = 0; v < all.n_values; ++v) {
      if (!(counted[v / 2 % 2] >> (v / 4 * 8 + v % 2) & 1)) all.values[v] = -infinity();
    }
    return all;
  }
};

}  // namespace fusefield
