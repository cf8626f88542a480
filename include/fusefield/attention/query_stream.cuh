// Streams a share of a set's queries past groups that own keys.
#pragma once

#include "fusefield/attention/problem.cuh"

namespace fusefield {

// A stage has a tile of queries, their upstream gradients and perhaps directions, their
// statistics, and the keys that each has chosen of each group's.
template <typename A, bool HasDirections, int NStatistics>
class QueryStream {
  using Problem = typename A::Problem;
  static constexpr int R = A::n_rows, n_threads = A::n_groups * group_threads;
  static constexpr int statistics_offset = A::key_bytes * (1 + HasDirections) + A::value_bytes;
  static constexpr int choices_offset = statistics_offset + 4 * R * Statistics::count;
  static constexpr int stage_bytes = choices_offset + 8 * R * A::n_groups;

 public:
  DEVICE QueryStream(const Problem& problem, const Owner<false>& owner, u32 split)
      : problem_(problem), owner_(owner) {
    const i64 n_tiles = ceil_div<i64>(problem.q.n_rows, R);
    copied_ = n_tiles * split / problem.n_splits * R;
    end_ = n_tiles * (split + 1) / problem.n_splits * R;
    n_tiles_ = (end_ - copied_) / R;
    for (int stage = 0; stage < A::n_ahead; ++stage) start_next_copy();
  }

  // The shared memory behind the stages.
  DEVICE static char* end() { return stage_at(A::n_stages); }

  // As `Keys` has them.
  template <typename Start, typename Use>
  DEVICE void for_each(Start start, Use use) {
    midway();
    int stage = 0;
#pragma unroll 1
    for (int i = 0; i < n_tiles_; ++i) {
      if (!lags_) meet();
      start(stage_at(stage));
      if (!lags_) start_next_copy();
      use(stage_at(stage));
      stage = stage + 1 < A::n_stages ? stage + 1 : 0;
    }
    if ((A::mode & 1) && !lags_) meet();
  }

  DEVICE void midway() {
    if (lags_) meet(), start_next_copy();
  }

  // Of the query of the thread's value number v.
  DEVICE static float statistic(const char* stage, int plane, int v) {
    const auto* pairs = reinterpret_cast<const Vector<float, 2>*>(stage + statistics_offset);
    const Vector<float, 2> pair = pairs[(plane * R + column_of_pair(v / 2)) / 2];
    return pair[v % 2];
  }

  // Keys that a query has not chosen get the score -Inf.
  DEVICE static void mask(typename A::Scores& scores, char* stage) {
    if (!A::top_k) return;
    const u64* chosen = choices(stage);
#pragma unroll
    for (int v = 0; v < scores.n_values; ++v) {
      const u64 bits = chosen[column_of_pair(v / 2) + v % 2];
      if (!(bits >> row_of_pair(v / 2) & 1)) scores.values[v] = -infinity();
    }
  }

 private:
  DEVICE static char* stage_at(int stage) { return shared_memory<char>() + stage * stage_bytes; }

  DEVICE static u64* choices(char* stage) {
    return reinterpret_cast<u64*>(stage + choices_offset) + group_index() * R;
  }

  DEVICE static void meet() {
    static_assert(A::n_ahead > 0);
    wait_for_copies<A::n_ahead - 1>();
    publish_operands();
    sync_threads(A::n_groups + 1, n_threads);
  }

  DEVICE void start_next_copy() {
    if (copied_ < end_) {
      char* const stage = stage_at(filled_);
      start_tile_copy<A::key_size>(stage, problem_.q);
      start_tile_copy<A::value_size>(stage + A::key_bytes, problem_.g);
      if (HasDirections) {
        start_tile_copy<A::key_size>(stage + A::key_bytes + A::value_bytes, problem_.u);
      }
      if (const int piece = threadIdx.x; piece < NStatistics * R / 4) {
        start_copy_of_16_bytes(
            stage + statistics_offset + 16 * piece,
            problem_.statistic(4 * piece / R, owner_.set, 4 * piece % R) + copied_);
      }
      if constexpr (A::top_k > 0) {
        u64* own = choices(stage);
        if (const int query = threadIdx.x % group_threads; query < R) {
          own[query] = problem_.chosen_bits(owner_.set, copied_ + query, owner_.first_row, 0, 1);
        }
      }
    }
    copied_ += R;
    filled_ = filled_ + 1 < A::n_stages ? filled_ + 1 : 0;
    commit_copies();
  }

  // A warp takes eight rows at a time, and eight lanes a block of 8x8: they meet in no bank.
  template <int Columns>
  DEVICE void start_tile_copy(char* to, const Matrices<typename A::T>& matrices) const {
    const auto* first = matrices.data + owner_.set * matrices.set_stride;
    const int lane = lane_index(), own_block = lane / 8;
#pragma unroll
    for (int round = 0; round < R; round += n_threads / 4) {
      const int row = round + threadIdx.x / 32 * 8 + lane % 8;
      if (R % (n_threads / 4) && row >= R) break;
      const auto* from = first + lesser(copied_ + row, problem_.q.n_rows - 1) * matrices.row_stride;
#pragma unroll
      for (int block = 0; block < Columns / 8; block += 4) {
        if (Columns % 32 && block + own_block >= Columns / 8) break;
        start_copy_of_16_bytes(to + (block + own_block) * Blocked<R>::column_stride + 16 * row,
                               from + 8 * (block + own_block));
      }
    }
  }

  const Problem& problem_;
  const Owner<false> owner_;
  i64 copied_, end_;
  const bool lags_ = A::lags();
  int n_tiles_, filled_ = 0;
};

}  // namespace fusefield
