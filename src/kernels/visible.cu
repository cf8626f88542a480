// Each ray's samples up to the first that too little light reaches. One kernel counts them, and the
// other copies them. A warp takes one ray.
#include "fusefield/rays/samples.cuh"

namespace fusefield {

struct CountVisible {
  static constexpr int min_blocks = 1;

  struct Args {
    Segments samples;
    i64* counts;
    float least_light;
  };

  DEVICE static void run(const Args& args) {
    const i64 ray = global_warp_index();
    if (ray >= args.samples.n_rays) return;
    const Range rows = args.samples.of(ray);
    i64 count = rows.end - rows.begin;
    float depth = 0.f;
    for (i64 first = rows.begin; first < rows.end; first += 32) {
      const i64 i = first + lane_index();
      const float before = running_sum(depth, i < rows.end ? args.samples.thickness(i) : 0.f);
      const u32 hidden = __ballot_sync(all_lanes, i < rows.end && expf(-before) < args.least_light);
      if (hidden) {
        count = first - rows.begin + __ffs(hidden) - 1;
        break;
      }
    }
    if (lane_index() == 0) args.counts[ray] = count;
  }
};

struct CopyVisible {
  static constexpr int min_blocks = 1;

  struct Args {
    Segments samples;
    const float* positions;
    Packing packing;
  };

  DEVICE static void run(const Args& args) {
    args.packing.pack([&](i64 ray, Range rows) {
      const i64 shift = args.samples.of(ray).begin - rows.begin;
      for (i64 row = rows.begin + lane_index(); row < rows.end; row += 32) {
        const i64 i = row + shift;
        args.packing.put(row, ray, args.samples.t_starts[i], args.samples.t_ends[i],
                         load_vector<3>(args.positions + 3 * i));
      }
    });
  }
};

}  // namespace fusefield
