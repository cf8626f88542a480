// From 8-bit tables to the float32 that the grids' kernels read. A row of blocks takes a level.
#include "fusefield/quantized/codes.cuh"

namespace fusefield {

template <typename Codes>
struct ExpandTables {
  static constexpr int min_blocks = 1;

  struct Args {
    const signed char* codes;
    const float* level_scales;
    const i64* level_starts;  // and the end of the last
    float* tables;
  };

  DEVICE static void run(const Args& args) {
    const float scale = args.level_scales[blockIdx.y];
    const i64 start = args.level_starts[blockIdx.y], end = args.level_starts[blockIdx.y + 1];
    const i64 own = global_thread_index(), n_threads = i64(gridDim.x) * blockDim.x;
    // Four at a time, if the level is made of such.
    if ((start | end) % 4 == 0) {
      for_each_loaded<4>(
          own, (end - start) / 4, n_threads,
          [&](i64 i) { return load_vector<4>(args.codes + start + 4 * i); },
          [&](i64 i, const auto& codes) {
            Vector<float, 4> values;
#pragma unroll
            for (int k = 0; k < 4; ++k) values[k] = scale * Codes::decode(codes[k]);
            store_vector(args.tables + start + 4 * i, values);
          });
    } else {
      for (i64 i = start + own; i < end; i += n_threads) {
        args.tables[i] = scale * Codes::decode(args.codes[i]);
      }
    }
  }
};

}  // namespace fusefield
