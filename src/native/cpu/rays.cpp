#include "rays.h"

#include <algorithm>
#include <vector>

#include "borrowed.h"

namespace fusefield::cpu {
namespace {

constexpr i64 rays_per_task = 64;

class Occupancy {
 public:
  explicit Occupancy(const March& march) : binaries_(march.binaries), boxes_(march.shape[0]) {
    for (int axis = 0; axis < 3; ++axis) {
      sides_[axis] = march.shape[axis + 1];
      for (size_t level = 0; level < boxes_.size(); ++level) {
        const float* corners = march.boxes + 6 * level + axis;
        boxes_[level].low[axis] = corners[0];
        boxes_[level].scale[axis] = sides_[axis] / (corners[3] - corners[0]);
      }
    }
  }

  bool at(const float* origin, const float* direction, float distance) const {
    for (size_t level = 0; level < boxes_.size(); ++level) {
      i64 index = level;
      int axis = 0;
      for (; axis < 3; ++axis) {
        const float point = origin[axis] + direction[axis] * distance;
        const float cell = (point - boxes_[level].low[axis]) * boxes_[level].scale[axis];
        if (!(cell >= 0 && cell < sides_[axis])) break;
        index = index * sides_[axis] + int(cell);
      }
      if (axis == 3) return binaries_[index];
    }
    return false;
  }

 private:
  struct Box {
    float low[3], scale[3];
  };
  const bool* binaries_;
  std::vector<Box> boxes_;
  int sides_[3];
};

// Calls found(sample, step, start, end) from `first_step` on, and returns the number of samples.
template <typename Found>
i64 follow(const March& march, const Occupancy& occupancy, i64 ray, i64 first_step, i64 limit,
           const Found& found) {
  const float *origin = march.origins + 3 * ray, *direction = march.directions + 3 * ray;
  double edge = march.starts[ray];
  i64 count = 0;
  for (i64 step = 0; step < march.n_steps[ray] && count < limit; ++step) {
    const float start = edge;
    const float end = edge += std::max(march.step_size, edge * march.cone_angle);
    if (step >= first_step && occupancy.at(origin, direction, (start + end) / 2)) {
      found(count++, step, start, end);
    }
  }
  return count;
}

template <typename Body>
void for_each_ray(const March& march, const Body& body) {
  const Occupancy occupancy(march);
  const i64 n_tasks = (march.n_rays + rays_per_task - 1) / rays_per_task;
  for_each_task(march.n_threads, n_tasks, [&](i64 task) {
    const i64 end = std::min(march.n_rays, (task + 1) * rays_per_task);
    for (i64 ray = task * rays_per_task; ray < end; ++ray) body(occupancy, ray);
  });
}

}  // namespace

void recurrence(const float* terms, const float* factors, const bool* is_first, i64 n,
                bool backwards, float* results, float* before) {
  double result = 0;
  for (i64 k = 0; k < n; ++k) {
    const i64 i = backwards ? n - 1 - k : k;
    const bool starts = k == 0 || is_first[backwards ? i + 1 : i];
    before[i] = starts ? 0 : result;
    result = starts ? terms[i] : (factors ? factors[i] * result : result) + terms[i];
    results[i] = result;
  }
}

void March::count(i64 limit, i64* counts, i64* n_skipped) const {
  for_each_ray(*this, [&](const Occupancy& occupancy, i64 ray) {
    n_skipped[ray] = 0;
    counts[ray] = follow(*this, occupancy, ray, 0, limit, [&](i64 sample, i64 step, float, float) {
      if (sample == 0) n_skipped[ray] = step;
    });
  });
}

void March::write(const i64* counts, const i64* n_skipped, const i64* places, float* t_starts,
                  float* t_ends) const {
  for_each_ray(*this, [&](const Occupancy& occupancy, i64 ray) {
    follow(*this, occupancy, ray, n_skipped[ray], counts[ray],
           [&](i64 sample, i64, float start, float end) {
             t_starts[places[ray] + sample] = start, t_ends[places[ray] + sample] = end;
           });
  });
}

}  // namespace fusefield::cpu
