// What all attention kernels share. For one query and each key,
//   score = q . k, and p = softmax(scale * score);
//   pull = g . v, where g is the upstream gradient of the query's result;
//   drift = scale * u . k, where u is the direction of a second derivative by the query.
#pragma once

#include "fusefield/attention/products.cuh"
#include "fusefield/attention/tile_stream.cuh"
#include "fusefield/ptx/math.cuh"

namespace fusefield {

// What is known of each query, in planes. A set's queries are padded to a multiple of `padding`.
struct Statistics {
  static constexpr int padding = 128;
  float largest_score;
  float log_weight;                         // of the best key, to base 2; -Inf for padding
  float mean_pull, mean_drift, covariance;  // all under p
};

template <typename Storage, int KeySize, int ValueSize, int TopK, int Rows, int Stages, int Groups,
          int MinBlocks, bool Interleaves>
struct Attention {
  using T = Storage;
  using Scores = Sums<Rows>;
  static constexpr int key_size = KeySize, value_size = ValueSize, top_k = TopK;
  static constexpr int n_rows = Rows, n_stages = Stages, n_groups = Groups, min_blocks = MinBlocks;
  static constexpr int owned_rows = Groups * tile_rows;
  static constexpr int key_bytes = 2 * Rows * KeySize, value_bytes = 2 * Rows * ValueSize;
  // Whether a tile's last products still run while the next tile's first ones start.
  static constexpr bool overlaps = has_wgmma && Stages > 2;
  // Whether a tile's exponentials are taken while its other products run, which needs registers.
  static constexpr bool interleaves = Interleaves;
  // A weight is p times 2 to this power, so that small ones keep their digits.
  static constexpr int weight_exponent = is_same<T, half> ? 14 : 0;

  // A kernel leaves those pointers unset that it does not need.
  struct Problem {
    Matrices<T> q, k, v, g, u;
    char* key_tiles;     // [set][tile]: stages of keys and values, shuffled
    char* query_tiles;   // see `QueryTiles`
    float* normalisers;  // the first two planes of `Statistics`
    float* means;        // the others, for a second derivative
    int* chosen;         // [set][query][TopK]: its keys
    float* longest;      // the `LongestRow` of k, v, g and u
    i64 n_sets;
    i64 n_splits;  // how many blocks share a set's queries
    float scale;   // above zero

    DEVICE i64 n_padded_queries() const {
      return ceil_div<i64>(q.n_rows, Statistics::padding) * Statistics::padding;
    }

    DEVICE float* statistic(int number, i64 set, i64 query) const {
      const i64 plane = number < 2 ? number : number - 2, n_padded = n_padded_queries();
      return (number < 2 ? normalisers : means) + (plane * n_sets + set) * n_padded +
             lesser(query, n_padded - 1);
    }

    DEVICE void note(int number, const Owner& owner, int row, float value) const {
      if (threadIdx.x % 4 || owner.row(row) >= n_padded_queries()) return;
      *statistic(number, owner.set, owner.row(row)) = value;
    }

    // The first `Count` of each of the thread's two queries.
    template <int Count>
    DEVICE void recall(const Owner& owner, Statistics (&known)[2]) const {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto read = [&](int n) {
          return n < Count ? *statistic(n, owner.set, owner.row(row)) : 0.f;
        };
        known[row] = {read(0), read(1), read(2), read(3), read(4)};
      }
    }

    DEVICE float rate() const { return scale * 1.4426950408889634f; }

    DEVICE float weight(float score, const Statistics& known) const {
      return fast_exp2(fmaf(score - known.largest_score, rate(), known.log_weight));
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

    // Where groups own queries.
    DEVICE i64 own_set() const { return blockIdx.x / u32(n_splits); }

    template <typename Visit>
    DEVICE void for_each_owner(Visit visit) const {
      const i64 set = own_set(), own = group_index() * tile_rows;
#pragma unroll 1
      for (i64 first = blockIdx.x % u32(n_splits) * i64(owned_rows); first < n_padded_queries();
           first += n_splits * owned_rows) {
        visit(Owner{set, first + own});
      }
    }

    // The owner's rows. Those that it takes next are called into the cache.
    template <int Columns>
    DEVICE Operand<Columns> load(const Matrices<T>& matrices, const Owner& owner) const {
      const i64 next = owner.row(threadIdx.x % 2) + n_splits * owned_rows;
#pragma unroll
      for (int column = 0; column < Columns; column += 64) {
        const int own = lesser<int>(column + 16 * (threadIdx.x & 2), Columns - 1);
        prefetch_to_l2(matrices.row(owner.set, next) + own);
      }
      return owner.load<Columns>(matrices);
    }
  };

  // All of the block's set.
  struct Keys : TileStream<Attention, key_bytes + value_bytes> {
    DEVICE explicit Keys(const Problem& problem, int n_bytes = key_bytes + value_bytes)
        : Keys::TileStream(key_tile(problem, problem.own_set(), 0), n_key_tiles(problem), n_bytes) {
    }
  };

  DEVICE static int n_key_tiles(const Problem& problem) {
    return ceil_div<i64>(problem.k.n_rows, Rows);
  }

  DEVICE static char* key_tile(const Problem& problem, i64 set, i64 number) {
    return problem.key_tiles + (set * n_key_tiles(problem) + number) * (key_bytes + value_bytes);
  }

  // `place` 0 has a tile's keys or queries, 1 the values or upstream gradients, and 2 the
  // directions.
  DEVICE static char* matrix_at(char* tile, int place) {
    return tile + (place > 0) * key_bytes + (place > 1) * value_bytes;
  }

  // Keys that are past the end, or with `IsChosen` not chosen, get the score -Inf.
  template <bool IsChosen = (TopK > 0)>
  DEVICE static void mask(Scores& scores, const Problem& problem, const Owner& owner, int tile) {
    if constexpr (IsChosen) {
      static_assert(Rows <= 64);
      u64 bits[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const u64 own =
            problem.chosen_bits(owner.set, owner.row(row), tile * Rows, threadIdx.x % 4, 4);
        bits[row] = union_of_row(own) >> column_of_pair(0);
      }
#pragma unroll
      for (int v = 0; v < scores.n_values; ++v) {
        if (!(bits[v / 2 % 2] >> (v / 4 * 8 + v % 2) & 1)) scores.values[v] = -infinity();
      }
    } else if (const int n_left = int(problem.k.n_rows) - tile * Rows; n_left < Rows) {
      const int n_own = n_left - column_of_pair(0);
#pragma unroll
      for (int v = 0; v < scores.n_values; ++v) {
        if (v / 4 * 8 + v % 2 >= n_own) scores.values[v] = -infinity();
      }
    }
  }
};

}  // namespace fusefield
