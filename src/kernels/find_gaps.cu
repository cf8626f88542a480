// For each cell of nested occupancy grids: 0 if it is occupied, or else 1 + log2 of the side of the
// largest empty, aligned cube around it, up to 16. A block takes 16^3 cells, and a thread 2^3.
#include "fusefield/common.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

struct FindGaps {
  static constexpr int min_blocks = 1;

  struct Args {
    const bool* binaries;
    unsigned char* gaps;
    int resolution;  // a multiple of 4, so that a grid ends on the walls of the next one's cells
  };

  DEVICE static void run(const Args& args) {
    const int n = args.resolution, n_blocks = ceil_div(n, 16), level = blockIdx.y;
    int corner[3];
#pragma unroll
    for (int d = 0, block = blockIdx.x; d < 3; ++d, block /= n_blocks) {
      const int bits = threadIdx.x >> d;  // every third bit belongs to this axis
      corner[2 - d] = block % n_blocks * 16 + 2 * ((bits & 1) | (bits >> 2 & 2) | (bits >> 4 & 4));
    }
    const bool exists = corner[0] < n && corner[1] < n && corner[2] < n;
    const auto coordinate = [&](int cell, int d) { return corner[d] + (cell >> d & 1); };
    const auto index = [&](int cell) {
      return ((i64(level) * n + coordinate(cell, 0)) * n + coordinate(cell, 1)) * n +
             coordinate(cell, 2);
    };
    u32 occupied = 0;
#pragma unroll
    for (int cell = 0; cell < 8; ++cell) {
      bool is_inner = level > 0;  // no gap may reach into the finer grid
#pragma unroll
      for (int d = 0; d < 3; ++d) is_inner &= u32(coordinate(cell, d) - n / 4) < n / 2;
      occupied |= (exists && (is_inner || args.binaries[index(cell)])) << cell;
    }
    u32* of_warps = shared_memory<u32>();
    const u32 of_warp = __ballot_sync(all_lanes, occupied), warp = threadIdx.x / 32;
    if (lane_index() == 0) of_warps[warp] = of_warp;
    const bool has_any = __syncthreads_or(of_warp != 0);
    const int gap = 1 + !occupied + !(of_warp >> lane_index() / 8 * 8 & 255) +
                    !(of_warp | of_warps[warp ^ 1]) + !has_any;
    for (int cell = 0; cell < 8 && exists; ++cell) {
      args.gaps[index(cell)] = occupied >> cell & 1 ? 0 : gap;
    }
  }
};

}  // namespace fusefield
