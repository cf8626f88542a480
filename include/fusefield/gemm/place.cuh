// Where a thread's sums lie, and what epilogues read and write beside the product's results.
//
// A forward pass leaves its slopes in the order in which threads hold them. Later passes have the
// same tiles, so that each thread reads just what its counterpart wrote.
#pragma once

#include "fusefield/gemm/problem.cuh"
#include "fusefield/gemm/scale.cuh"

namespace fusefield {

struct Place {
  const Problem& problem;
  Tile tile;
  int thread, n_threads;

  // The thread's first of `n` items. The others follow at a distance of `n_threads`.
  template <typename Item>
  DEVICE Item* items(void* all, int n) const {
    return static_cast<Item*>(all) + i64(tile.index) * n * n_threads + thread;
  }

  template <typename Fragment>
  DEVICE int first_column() const {
    return tile.column + Fragment::first_column();
  }
};

// A thread's N values of type T, which move in groups of 16 bytes.
template <typename T, int N>
struct OwnValues {
  static constexpr int group = 16 / sizeof(T), n_groups = N / group;

  Vector<T, group>* const first;
  const int stride;

  DEVICE OwnValues(void* all, const Place& place)
      : first(place.items<Vector<T, group>>(all, n_groups)), stride(place.n_threads) {}

  DEVICE Vector<T, group>& operator[](int i) const { return first[i * stride]; }
};

// Finds the `Scale` of what a product stores. Its `largest` starts at zero.
struct Gauge {
  Scale* const scale;
  const u32 largest_known;

  DEVICE Gauge(Scale* scale) : scale(scale), largest_known(scale ? __ldcg(&scale->largest) : 0) {}

  DEVICE void report(const Place& place, float unit, float largest) const {
    const u32 bits = warp_max(magnitude_bits(largest));
    if (lane_index() == 0 && bits > largest_known) atomicMax(&scale->largest, bits);
    if (place.tile.index == 0 && place.thread == 0) scale->unit = unit;
  }
};

// Each warp sums its rows into one row of `sums`, which spares a pass over the results.
template <typename Fragment, int N>
DEVICE void store_column_sums(float* sums, const Place& place, const float (&values)[N]) {
  constexpr int run = Fragment::run, run_step = Fragment::run_step;
  const int rows_left = place.problem.m - place.tile.row - Fragment::first_row();
  float own[Fragment::n_columns] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int column = Fragment::column(i);
    if (Fragment::row(i) < rows_left) own[column / run_step * run + column % run] += values[i];
  }

  // In each round a lane hands half of its columns to a partner, and gets the other half of theirs.
  int first = 0;
#pragma unroll
  for (int distance = 1; distance < Fragment::n_lanes; distance *= 2) {
    const int mask = distance * Fragment::lane_step, n_kept = Fragment::n_columns / 2 / distance;
    const bool keeps_upper = lane_index() & mask;
#pragma unroll
    for (int j = 0; j < Fragment::n_columns / 2; ++j) {
      if (j >= n_kept) continue;
      const float lower = own[j], upper = own[j + n_kept];
      own[j] = (keeps_upper ? upper : lower) +
               __shfl_xor_sync(all_lanes, keeps_upper ? lower : upper, mask);
    }
    first += keeps_upper ? n_kept : 0;
  }

  const int row = place.tile.row / tile_height * Fragment::n_groups + Fragment::group();
  sums += i64(row) * place.problem.n;
#pragma unroll
  for (int j = 0; j < Fragment::n_columns / Fragment::n_lanes; ++j) {
    const u32 i = first + j;
    const int column = place.first_column<Fragment>() + i / run * run_step + i % run;
    if (column < place.problem.n) sums[column] = own[j];
  }
}

}  // namespace fusefield
