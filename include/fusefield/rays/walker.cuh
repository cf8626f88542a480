// One thread's way along a ray, through nested grids around the origin, the first of side one.
// It finds the samples of march.cu, but leaps over the gaps of find_gaps.cu.
#pragma once

#include "fusefield/ptx/math.cuh"
#include "fusefield/rays/steps.cuh"

namespace fusefield {

struct Gaps {
  const unsigned char* cells;
  int resolution, n_levels;
  Stepping stepping;
  float near;
};

DEVICE float largest_coordinate(const Point& p) {
  return fmaxf(fmaxf(fabsf(p[0]), fabsf(p[1])), fabsf(p[2]));
}

class Walker {
 public:
  Ray ray = {};
  float start = 0.f, end = 0.f;  // of the last step that was tried

  DEVICE void begin(const Gaps& gaps) {
    const float half = power_of_two(gaps.n_levels - 2);
    const Span span = ray.through({-half, -half, -half}, {half, half, half});
    steps_ = Steps(gaps.stepping, gaps.near, infinity(), span);
    next_ = steps_.end <= max_steps ? steps_.first : infinity();
  }

  DEVICE bool has_ended() const { return !(next_ < steps_.end); }
  DEVICE float middle() const { return (start + end) / 2; }

  // Returns whether the next step is a sample.
  DEVICE bool try_step(const Gaps& gaps) {
    start = steps_.edge(next_), end = steps_.edge(next_ + 1), next_ += 1;
    const Point point = ray.at(middle());
    const int level = greater(exponent_of(magnitude_bits(largest_coordinate(point))) + 2, 0);
    if (level >= gaps.n_levels) return false;
    const float half = power_of_two(level - 1), scale = gaps.resolution * power_of_two(-level);
    Point place;
    int cell[3];
    u32 index = level;
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      place[d] = (point[d] + half) * scale;
      cell[d] = lesser(__float2int_rz(place[d]), gaps.resolution - 1);
      index = index * gaps.resolution + cell[d];
    }
    const int gap = gaps.cells[index];
    if (gap == 0) return true;
    const int side = 1 << (gap - 1);
    float way = infinity();
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      const int wall = lesser((cell[d] & -side) + (ray.direction[d] > 0) * side, gaps.resolution);
      way = fminf(way, fabsf((wall - place[d]) * fast_reciprocal(ray.direction[d] * scale)));
    }
    next_ = fmaxf(next_, ceilf(steps_.number_at(middle() + way) - 0.55f));
    return false;
  }

 private:
  Steps steps_;
  float next_ = 0.f;
};

}  // namespace fusefield
