// The steps of rays whose middles lie in occupied cells. One kernel counts them, and the other
// writes them. A warp takes one ray, 32 steps at a time.
#include "fusefield/rays/samples.cuh"

namespace fusefield {

struct March {
  const float *origins, *directions, *near, *far;
  const bool* binaries;
  const float* boxes;
  i64 n_boxes, n_x, n_y, n_z;
  Stepping stepping;
};

// Each lane holds one of the boxes.
class Marcher {
 public:
  DEVICE Marcher(const March& march, i64 index)
      : march_(march),
        ray_(Ray::load(march.origins, march.directions, index)),
        sides_{float(march.n_x), float(march.n_y), float(march.n_z)} {
    const float* box = march.boxes + 6 * lesser<int>(lane_index(), march.n_boxes - 1);
    const Point high = load_vector<3>(box + 3);
    low_ = load_vector<3>(box);
#pragma unroll
    for (int d = 0; d < 3; ++d) scale_[d] = sides_[d] / (high[d] - low_[d]);
    Span span = ray_.through(low_, high);
    for (int step = 1; step < march.n_boxes; step *= 2) {
      span.enter = fminf(span.enter, __shfl_xor_sync(all_lanes, span.enter, step));
      span.leave = fmaxf(span.leave, __shfl_xor_sync(all_lanes, span.leave, step));
    }
    span = {__shfl_sync(all_lanes, span.enter, 0), __shfl_sync(all_lanes, span.leave, 0)};
    steps = Steps(march.stepping, march.near[index], march.far[index], span);
  }

  // Returns which lanes' steps, from `first` on, are samples.
  DEVICE u32 look(int first) {
    const float number = first + lane_index();
    start = steps.edge(number), end = steps.edge(number + 1);
    position = ray_.at((start + end) / 2);
    bool is_open = number < steps.end, is_occupied = false;
    for (int level = 0; level < march_.n_boxes && __any_sync(all_lanes, is_open); ++level) {
      bool is_inside = is_open;
      Point cell;
#pragma unroll
      for (int d = 0; d < 3; ++d) {
        cell[d] = (position[d] - __shfl_sync(all_lanes, low_[d], level)) *
                  __shfl_sync(all_lanes, scale_[d], level);
        is_inside &= cell[d] >= 0 && cell[d] < sides_[d];
      }
      if (is_inside) {
        const int row = (level * int(march_.n_x) + int(cell[0])) * int(march_.n_y) + int(cell[1]);
        is_occupied = march_.binaries[i64(row) * int(march_.n_z) + int(cell[2])];
        is_open = false;
      }
    }
    return __ballot_sync(all_lanes, is_occupied);
  }

  Steps steps;
  float start, end;  // of this lane's step
  Point position;

 private:
  const March& march_;
  const Ray ray_;
  const Point sides_;
  Point low_, scale_;
};

struct CountSteps {
  static constexpr int min_blocks = 1;

  struct Args {
    March march;
    const bool* is_wanted;  // may be null
    i64 n_rays, limit;
    i64 endless;  // the count of a ray with more than `max_steps`
    i64* counts;
    bool* is_taken;  // wanted, and not endless
    int* firsts;     // the step of each ray's first sample
  };

  DEVICE static void run(const Args& args) {
    const i64 ray = global_warp_index();
    if (ray >= args.n_rays) return;
    i64 count = 0;
    bool is_taken = !args.is_wanted || args.is_wanted[ray];
    if (is_taken) {
      Marcher marcher(args.march, ray);
      is_taken = marcher.steps.end <= max_steps;
      count = is_taken ? count_samples(args, marcher, ray) : args.endless;
    }
    if (lane_index() == 0) args.counts[ray] = count, args.is_taken[ray] = is_taken;
  }

  DEVICE static i64 count_samples(const Args& args, Marcher& marcher, i64 ray) {
    const int limit = args.limit;
    int count = 0;
    for (int step = marcher.steps.first; step < marcher.steps.end && count < limit; step += 32) {
      const u32 found = marcher.look(step);
      if (found && !count && lane_index() == 0) args.firsts[ray] = step + __ffs(found) - 1;
      count += __popc(found);
    }
    return lesser(count, limit);
  }
};

struct WriteSteps {
  static constexpr int min_blocks = 1;

  struct Args {
    March march;
    const int* firsts;
    Packing packing;
  };

  DEVICE static void run(const Args& args) {
    args.packing.pack([&](i64 ray, Range rows) {
      Marcher marcher(args.march, ray);
      for (int step = args.firsts[ray]; rows.begin < rows.end && step < marcher.steps.end;
           step += 32) {
        const u32 found = marcher.look(step), own = 1u << lane_index();
        const i64 row = rows.begin + __popc(found & (own - 1));
        if (found & own && row < rows.end) {
          args.packing.put(row, ray, marcher.start, marcher.end, marcher.position);
        }
        rows.begin += __popc(found);
      }
    });
  }
};

}  // namespace fusefield
