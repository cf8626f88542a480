// From places in pictures to directions in the world, as reference/cameras.py defines it.
#include "fusefield/rays/steps.cuh"

namespace fusefield {

struct RayDirections {
  static constexpr int min_blocks = 1;
  static constexpr int newton_steps = 10;
  static constexpr float max_residual = 1e-5f;

  struct Args {
    const float* points;
    const i64* views;
    const float *rotations, *intrinsics;
    const float* distortions;  // may be null
    const bool* is_fisheye;
    i64 n_points, n_views, has_one_view;
    float* directions;
  };

  DEVICE static float not_a_number() { return __int_as_float(0x7fffffff); }

  DEVICE static Pair undistorted(Pair wanted, const float* lens) {
    const float k1 = lens[0], k2 = lens[1], k3 = lens[2], k4 = lens[3], p1 = lens[4], p2 = lens[5];
    float x = wanted.x, y = wanted.y;
    bool is_found = false;
    for (int step = 0; step < newton_steps; ++step) {
      const float square = x * x + y * y;
      const float radial = 1 + square * (k1 + square * (k2 + square * (k3 + square * k4)));
      const float slope = 2 * (k1 + square * (2 * k2 + square * (3 * k3 + square * 4 * k4)));
      const float factor = radial + 2 * (p1 * y + p2 * x);
      const Pair error = {x * factor + p2 * square - wanted.x, y * factor + p1 * square - wanted.y};
      const float xx = factor + x * (x * slope + 4 * p2), yy = factor + y * (y * slope + 4 * p1);
      const float xy = x * y * slope + 2 * (p1 * x + p2 * y), determinant = xx * yy - xy * xy;
      x -= (yy * error.x - xy * error.y) / determinant;
      y -= (xx * error.y - xy * error.x) / determinant;
      is_found = error.x * error.x + error.y * error.y < max_residual * max_residual &&
                 determinant > 0 && radial > 0;
      if (is_found) break;  // that last step has squared the error
    }
    return is_found ? Pair{x, y} : Pair{not_a_number(), not_a_number()};
  }

  DEVICE static void run(const Args& args) {
    const i64 i = global_thread_index();
    if (i >= args.n_points) return;
    i64 view = args.views[args.has_one_view ? 0 : i];
    view += view < 0 ? args.n_views : 0;
    if (u64(view) >= args.n_views) {
      return store_vector(args.directions + 3 * i, Point{not_a_number(), 0.f, 0.f});
    }
    const float *intrinsics = args.intrinsics + 4 * view, *rotation = args.rotations + 9 * view;
    Pair plane = {(args.points[2 * i] - intrinsics[2]) / intrinsics[0],
                  (args.points[2 * i + 1] - intrinsics[3]) / intrinsics[1]};
    if (args.distortions) plane = undistorted(plane, args.distortions + 6 * view);
    float forwards = 1.f;
    if (args.is_fisheye[view]) {
      const float angle = sqrtf(plane.x * plane.x + plane.y * plane.y);
      const float factor = angle > 0 ? sinf(angle) / angle : 1.f;
      plane = {plane.x * factor, plane.y * factor};
      forwards = angle > pi ? not_a_number() : cosf(angle);
    }
    Point direction;
    float square = 0.f;
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      const float* row = rotation + 3 * d;
      direction[d] = plane.x * row[0] - plane.y * row[1] - forwards * row[2];
      square += direction[d] * direction[d];
    }
    const float length = square < 1e-24f ? 1e-12f : sqrtf(square);
#pragma unroll
    for (int d = 0; d < 3; ++d) args.directions[3 * i + d] = direction[d] / length;
  }
};

}  // namespace fusefield
