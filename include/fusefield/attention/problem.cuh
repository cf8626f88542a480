// What all attention kernels share. For one query and each key,
//   score = q . k, and p = softmax(scale * score);
//   pull = g . v, where g is the upstream gradient of the query's result;
//   drift = scale * u . k, where u is the direction of a second derivative by the query.
#pragma once

#include "fusefield/attention/owners.cuh"
#include "fusefield/attention/products.cuh"
#include "fusefield/copy_ring.cuh"
#include "fusefield/ptx/math.cuh"

namespace fusefield {

// What is known of each query, in planes. A set's queries are padded to a multiple of `padding`.
struct Statistics {
  static constexpr int count = 5, padding = 128;
  float largest_score;
  float log_weight;                         // of the best key, to base 2; -Inf for padding
  float mean_pull, mean_drift, covariance;  // all under p
};

template <typename Storage, int KeySize, int ValueSize, int TopK, int Rows, int Stages, int Groups,
          int MinBlocks, int Mode>
struct Attention {
  using T = Storage;
  using Scores = Sums<Rows>;
  using Queries = Owner<true>;
  static constexpr int key_size = KeySize, value_size = ValueSize, top_k = TopK;
  static constexpr int n_rows = Rows, n_stages = Stages, n_groups = Groups, min_blocks = MinBlocks;
  static constexpr int owned_rows = Groups * tile_rows;
  // Where a stage has its keys or queries, its values or upstream gradients, and its directions.
  static constexpr int key_bytes = 2 * Rows * KeySize, value_bytes = 2 * Rows * ValueSize;
  // Whether a tile's last products still run while the next tile's first ones start.
  static constexpr bool overlaps = has_wgmma && Stages > 2;
  static constexpr int n_ahead = Stages - 1 - overlaps - Mode / 8;  // copies under way
  static constexpr int mode = Mode;
  // Whether this group runs half a tile behind, so that it multiplies while the others
  // exponentiate.
  DEVICE static bool lags() { return (Mode & 1) && group_index() % 2; }
  // A weight is p times 2 to this power, so that small ones keep their digits.
  static constexpr int weight_exponent = is_same<T, half> ? 14 : 0;

  // A kernel leaves those pointers unset that it does not need.
  struct Problem {
    Matrices<T> q, k, v, g, u;
    char* key_tiles;     // [set][tile]: stages of keys and values, shuffled
    float* normalisers;  // the first two planes of `Statistics`
    float* means;        // the others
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

    DEVICE void note(int number, const Queries& owner, int row, float value) const {
      if (threadIdx.x % 4 || owner.row(row) >= n_padded_queries()) return;
      *statistic(number, owner.set, owner.row(row)) = value;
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
        visit(Queries{set, first + own});
      }
    }

    // The owner's rows. Those that it takes next are called into the cache.
    template <int Columns>
    DEVICE Operand<Columns> load(const Matrices<T>& matrices, const Queries& owner) const {
      const i64 next = owner.row(threadIdx.x % 2) + n_splits * owned_rows;
#pragma unroll
      for (int column = 0; column < Columns; column += 64) {
        const int own = lesser<int>(column + 16 * (threadIdx.x & 2), Columns - 1);
        prefetch_to_l2(matrices.row(owner.set, next) + own);
      }
      return owner.template load<Columns>(matrices);
    }
  };

  // Goes round a set's tiles of keys and values, as often as it is asked to.
  class Keys {
    static constexpr int tile_bytes = key_bytes + value_bytes;
    using Ring = CopyRing<Stages, tile_bytes>;

   public:
    const int n_tiles;

    DEVICE explicit Keys(const Problem& problem, int n_wanted_bytes = tile_bytes)
        : n_tiles(ceil_div<i64>(problem.k.n_rows, Rows)),
          n_bytes_(n_wanted_bytes),
          tiles_(problem.key_tiles + problem.own_set() * n_tiles * tile_bytes) {
      for (int i = 0; i < n_ahead; ++i) start_next_copy();
      midway();
    }

    DEVICE ~Keys() {
      if ((Mode & 1) && !lags_) meet();
      for (int i = 0; i < n_ahead; ++i) ring_.template wait_for_oldest<0>();
    }

    // The shared memory behind the tiles.
    DEVICE static char* end() { return shared_memory<char>() + Ring::bytes; }

    // With `overlaps`, the tile before stays as it is until `midway`.
    DEVICE char* next() {
      if (!lags_) meet();
      char* tile = shared_memory<char>() + stage_ * tile_bytes;
      stage_ = stage_ + 1 < Stages ? stage_ + 1 : 0;
      return tile;
    }

    // Call once for each tile, when the products of the one before have ended.
    DEVICE void midway() {
      if (lags_) meet();
    }

    // Calls use(tile, its number) for each.
    template <typename Use>
    DEVICE void for_each(Use use) {
#pragma unroll 1
      for (int i = 0; i < n_tiles; ++i) use(next(), i);
    }

   private:
    DEVICE void meet() {
      static_assert(n_ahead > 0);
      ring_.template wait_for_oldest<n_ahead - 1>();
      sync_threads(Groups + 1, Groups * group_threads);
      start_next_copy();
    }

    DEVICE void start_next_copy() {
      ring_.start(tiles_ + i64(copied_) * tile_bytes, n_bytes_);
      copied_ = copied_ + 1 < n_tiles ? copied_ + 1 : 0;
    }

    const bool lags_ = lags();
    const int n_bytes_;
    const char* const tiles_;
    Ring ring_;
    int copied_ = 0, stage_ = 0;
  };

  // Keys that are past the end, or with `IsChosen` not chosen, get the score -Inf.
  template <bool IsChosen = (TopK > 0)>
  DEVICE static void mask(Scores& scores, const Problem& problem, const Queries& owner, int tile) {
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
