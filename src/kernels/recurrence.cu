// result = factor * the result before it on the ray + term, for rays of any length.
//
// A warp takes a run of 32 samples. The first kernel notes what each run does to the result that
// enters it, the second joins those notes within groups of 32, and the third back to the ray's
// start.
#include "fusefield/common.cuh"

namespace fusefield {

// x -> factor * x + term, unless a ray starts within.
struct Link {
  float factor, term;
  int starts;

  DEVICE Link after(const Link& earlier) const {
    if (starts) return *this;
    return {factor * earlier.factor, factor * earlier.term + term, earlier.starts};
  }

  DEVICE Link from_lane(int lane) const {
    return {__shfl_sync(all_lanes, factor, lane), __shfl_sync(all_lanes, term, lane),
            __shfl_sync(all_lanes, starts, lane)};
  }

  // This lane's after those of all earlier lanes.
  DEVICE Link scanned() const {
    Link link = *this;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const Link earlier = link.from_lane(greater(lane_index() - step, 0));
      if (lane_index() >= step) link = link.after(earlier);
    }
    return link;
  }
};

struct JoinRuns {
  static constexpr int min_blocks = 1;

  struct Args {
    Link* runs;
    i64 n;
  };

  DEVICE static void run(const Args& args) {
    const i64 i = global_thread_index();
    const Link link = (i < args.n ? args.runs[i] : Link{0.f, 0.f, true}).scanned();
    if (i < args.n) args.runs[i] = link;
  }
};

template <bool Finishes>
struct Recurrence {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* terms;
    const float* factors;  // null for ones
    const bool* is_first;
    i64 n, backwards;
    Link* runs;
    float *results, *before;
  };

  DEVICE static void run(const Args& args) {
    const i64 k = global_thread_index(), run = k / 32, i = args.backwards ? args.n - 1 - k : k;
    if (32 * run >= args.n) return;
    Link own = {0.f, 0.f, true};
    if (k < args.n) {
      own = {args.factors ? args.factors[i] : 1.f, args.terms[i],
             k == 0 || args.is_first[i + args.backwards]};
    }
    const Link link = own.scanned();
    if constexpr (Finishes) {
      Link entering = run ? args.runs[run - 1] : Link{0.f, 0.f, true};
      for (i64 end = (run - 1) / 32; !entering.starts; end -= 32) {
        const i64 group = greater(end - 32 + lane_index(), 0ll);
        entering = entering.after(args.runs[32 * group + 31].scanned().from_lane(31));
      }
      const float result = link.after(entering).term, before = __shfl_up_sync(all_lanes, result, 1);
      if (k >= args.n) return;
      args.results[i] = result;
      args.before[i] = own.starts ? 0.f : lane_index() ? before : entering.term;
    } else if (lane_index() == 31) {
      args.runs[run] = link;
    }
  }
};

}  // namespace fusefield
