// From 8-bit tables to the float32 that the grids' kernels read. A row of blocks takes a level.
#include "fusefield/common.cuh"

namespace fusefield {

template <bool IsFloat8>
struct ExpandTables {
  static constexpr int min_blocks = 1;

  struct Args {
    const signed char* codes;
    const float* level_scales;
    const i64* level_starts;  // and the end of the last
    float* tables;
  };

  DEVICE static float decode(int code) {
    if constexpr (!IsFloat8) return code;
    // e4m3 is the top of a float16 whose exponent has one bit less.
    return 256 * to_float(half{u16((code & 0x80) << 8 | (code & 0x7f) << 7)});
  }

  DEVICE static void run(const Args& args) {
    const float scale = args.level_scales[blockIdx.y];
    const i64 start = args.level_starts[blockIdx.y], end = args.level_starts[blockIdx.y + 1];
#pragma unroll 4
    for (i64 i = start + global_thread_index(); i < end; i += gridDim.x * blockDim.x) {
      args.tables[i] = scale * decode(__ldg(args.codes + i));
    }
  }
};

}  // namespace fusefield
