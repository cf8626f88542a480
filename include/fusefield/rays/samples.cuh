// Flattened samples within a budget, as rays/samples.py describes them. A warp takes one ray.
#pragma once

#include "fusefield/rays/steps.cuh"

namespace fusefield {

DEVICE i64 global_warp_index() { return global_thread_index() / 32; }

// The sums of the lanes before this one, or if `Backwards` after it, and of all.
template <bool Backwards = false>
DEVICE Pair warp_scan(float value) {
  const int place = Backwards ? 31 - lane_index() : lane_index();
  const auto earlier = [&](int step) {
    const float found = Backwards ? __shfl_down_sync(all_lanes, value, step)
                                  : __shfl_up_sync(all_lanes, value, step);
    return place >= step ? found : 0.f;
  };
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value += earlier(step);
  return {earlier(1), __shfl_sync(all_lanes, value, Backwards ? 0 : 31)};
}

// Carries `total` from one run of 32 values to the next, and returns the sum before this lane's.
template <bool Backwards = false>
DEVICE float running_sum(float& total, float value) {
  const Pair sums = warp_scan<Backwards>(value);
  const float before = total + sums.x;
  total += sums.y;
  return before;
}

struct Range {
  i64 begin, end;
};

struct Segments {
  const float *t_starts, *t_ends, *sigmas;
  const i64* packed_info;
  i64 n_rays, n_rows;

  static constexpr float max_density = 1e25f;

  DEVICE Range of(i64 ray) const {
    const i64 begin = greater(lesser(packed_info[2 * ray], n_rows), 0ll);
    return {begin, begin + greater(lesser(packed_info[2 * ray + 1], n_rows - begin), 0ll)};
  }

  DEVICE float thickness(i64 i) const {
    return (sigmas[i] > max_density ? max_density : sigmas[i]) * (t_ends[i] - t_starts[i]);
  }
};

// Warps beyond the last ray share the rows from `first` on.
template <typename Visit>
DEVICE void for_each_unused_row(i64 n_rays, i64 first, i64 n_rows, Visit visit) {
  const i64 step = i64(gridDim.x) * blockDim.x - 32 * n_rays;
  for (i64 i = first + global_thread_index() - 32 * n_rays; i < n_rows; i += step) visit(i);
}

struct Packing {
  const i64* ends;  // the running sum of the rays' counts
  const bool* is_wanted;
  i64 n_rays, budget;
  i64* ray_indices;
  float *t_starts, *t_ends, *positions;
  i64 *packed_info, *count;
  bool* is_whole;

  // Calls fill(ray, its rows) for this warp's ray if it gets any, and writes all else.
  template <typename Fill>
  DEVICE void pack(Fill fill) const {
    const i64 ray = global_warp_index();
    if (ray >= n_rays) {
      const i64 total = total_within_budget();
      if (ray == n_rays && lane_index() == 0) *count = total;
      for_each_unused_row(n_rays, total, budget, [&](i64 i) { put(i, n_rays - 1, 0.f, 0.f, {}); });
      return;
    }
    Range rows = {ray ? ends[ray - 1] : 0, ends[ray]};
    const bool fits = rows.end <= budget;
    if (!fits) rows.begin = rows.end = total_within_budget();
    if (lane_index() == 0) {
      store_vector(packed_info + 2 * ray, Vector<i64, 2>{rows.begin, rows.end - rows.begin});
      is_whole[ray] = fits && is_wanted[ray];
    }
    if (rows.end > rows.begin) fill(ray, rows);
  }

  DEVICE void put(i64 row, i64 ray, float start, float end, const Point& position) const {
    ray_indices[row] = ray, t_starts[row] = start, t_ends[row] = end;
    store_vector(positions + 3 * row, position);
  }

 private:
  // A search in which each lane tries one place.
  DEVICE i64 total_within_budget() const {
    i64 n_fitting = 0, stride = 1;
    while (32 * stride < n_rays) stride *= 32;
    for (; stride > 0; stride /= 32) {
      const i64 ray = n_fitting + (lane_index() + 1) * stride - 1;
      n_fitting += stride * __popc(__ballot_sync(all_lanes, ray < n_rays && ends[ray] <= budget));
    }
    return n_fitting ? ends[n_fitting - 1] : 0;
  }
};

}  // namespace fusefield
