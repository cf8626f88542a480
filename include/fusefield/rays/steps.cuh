// How a ray is cut into steps; reference/rays.py defines it.
#pragma once

#include "fusefield/common.cuh"

namespace fusefield {

using Point = Vector<float, 3>;

constexpr float max_steps = 1 << 24;  // float32 cannot tell more apart

DEVICE float infinity() { return __int_as_float(0x7f800000); }

struct Span {
  float enter, leave;
};

struct Ray {
  Point origin, direction;

  DEVICE static Ray load(const float* origins, const float* directions, i64 i) {
    return {load_vector<3>(origins + 3 * i), load_vector<3>(directions + 3 * i)};
  }

  // Unfused, as in PyTorch.
  DEVICE Point at(float t) const {
    Point point;
#pragma unroll
    for (int d = 0; d < 3; ++d) point[d] = __fadd_rn(origin[d], __fmul_rn(direction[d], t));
    return point;
  }

  // A miss enters at infinity, and leaves at minus infinity.
  DEVICE Span through(const Point& low, const Point& high) const {
    Span span = {-infinity(), infinity()};
    bool is_a_ray = true;
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      const float a = (low[d] - origin[d]) / direction[d], b = (high[d] - origin[d]) / direction[d];
      if (isnan(a) || isnan(b)) {  // a ray that runs within a wall is not limited by it
        is_a_ray &= direction[d] == 0 && isfinite(origin[d]);
      } else {
        span = {fmaxf(span.enter, fminf(a, b)), fminf(span.leave, fmaxf(a, b))};
      }
    }
    const bool hits = is_a_ray && span.leave > fmaxf(span.enter, 0.f) && isfinite(span.leave);
    return hits ? span : Span{infinity(), -infinity()};
  }
};

struct Stepping {
  float size, cone_angle;
  float log_growth;  // log2(1 + cone_angle)
};

// Those from `first` to below `end` reach into a span. The numbers are whole.
class Steps {
 public:
  float first = 0.f, end = 0.f;

  Steps() = default;

  DEVICE Steps(const Stepping& stepping, float near, float far, Span span)
      : size_(stepping.size), log_growth_(stepping.log_growth) {
    const float enter = fmaxf(span.enter, near), leave = fminf(span.leave, far);
    if (!(leave > enter) || !isfinite(near) || isnan(far)) return;
    const float even_reach = stepping.cone_angle > 0 ? size_ / stepping.cone_angle : infinity();
    // The near plane may be more steps away than float32 can count.
    const double n_skipped = floor((double(fminf(enter, fmaxf(even_reach, near))) - near) / size_);
    start_ = float(near + n_skipped * size_);
    n_even_ = fmaxf(ceilf((even_reach - start_) / size_), 0.f);
    first = fmaxf(floorf(number_at(enter)), 0.f);
    const float last = floorf(number_at(leave));
    end = last + ((edge(last) + edge(last + 1)) / 2 < leave);
  }

  DEVICE float edge(float number) const {
    const float even = fmaf(fminf(number, n_even_), size_, start_);
    return number > n_even_ ? even * exp2f((number - n_even_) * log_growth_) : even;
  }

  // With a fraction for how far into that step.
  DEVICE float number_at(float t) const {
    const float evenly = (t - start_) / size_;
    return evenly <= n_even_ ? evenly : n_even_ + log2f(t / edge(n_even_)) / log_growth_;
  }

 private:
  float size_ = 1.f, log_growth_ = 0.f, start_ = 0.f, n_even_ = 0.f;
};

}  // namespace fusefield
