// What all attention kernels share. For one query and each key,
//   score = q . k, and p = softmax(scale * score);
//   pull = g . v, where g is the upstream gradient of the query's result;
//   drift = scale * u . k, where u is the direction of a second derivative by the query.
#pragma once

#include "fusefield/attention/streams.cuh"
#include "fusefield/copy_ring.cuh"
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
    const char* key_tiles;  // [set][tile]: stages of keys and values, with zeros past their end
    float* normalisers;     // the first two planes of `Statistics`
    float* means;           // the others
    int* chosen;            // [set][query][TopK]: its keys
    i64 n_sets;
    float scale;  // above zero

    DEVICE i64 n_padded_queries() const { return ceil_div<i64>(q.n_rows, owned_rows) * owned_rows; }

    DEVICE float* statistic(int number, i64 set, i64 query) const {
      const i64 plane = number < 2 ? number : number - 2;
      return (number < 2 ? normalisers : means) + (plane * n_sets + set) * n_padded_queries() +
             query;
    }

    DEVICE float rate() const { return scale * 1.4426950408889634f; }
    DEVICE float exponential(float difference) const { return fast_exp2(difference * rate()); }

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

  // Goes round a set's tiles of keys and values, as often as it is asked to.
  class Keys {
   public:
    DEVICE Keys(const Problem& problem, i64 set, int n_wanted_bytes = tile_bytes)
        : n_tiles_(ceil_div<i64>(problem.k.n_rows, Rows)),
          n_bytes_(n_wanted_bytes),
          tiles_(problem.key_tiles + set * n_tiles_ * tile_bytes) {
      for (int i = 0; i < Stages - 1; ++i) start_next_copy();
    }

    // Calls use(tile, its first key) for each.
    template <typename Use>
    DEVICE void for_each(Use use) {
#pragma unroll 1
      for (int i = 0; i < n_tiles_; ++i) {
        use(ring_.acquire([&] { start_next_copy(); }), i64(i) * Rows);
      }
    }

    DEVICE void finish() { ring_.finish(); }

   private:
    static constexpr int tile_bytes = key_bytes + value_bytes;

    DEVICE void start_next_copy() {
      ring_.start(tiles_ + i64(next_) * tile_bytes, n_bytes_);
      next_ = next_ + 1 < n_tiles_ ? next_ + 1 : 0;
    }

    const int n_tiles_, n_bytes_;
    const char* const tiles_;
    CopyRing<Stages, tile_bytes> ring_;
    int next_ = 0;
  };

  template <typename Element = T, int Columns>
  DEVICE static Scores products(Operand<Columns>& own, char* streamed) {
    Scores scores;
    multiply<Element, false, false>(scores, own, {streamed});
    return scores;
  }

  // Of owned queries. Keys that are past the end, or with `IsChosen` not chosen, get -Inf.
  template <bool IsChosen = (TopK > 0), typename Element = T>
  DEVICE static Scores scores(const Problem& problem, const Owner& owner, Operand<KeySize>& q,
                              char* keys, i64 first_key) {
    Scores all = products<Element>(q, keys);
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
