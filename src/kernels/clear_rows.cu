// Writes zeros to the rows of a matrix from a count on, in words of two bytes.
#include "fusefield/common.cuh"

namespace fusefield {

struct ClearRows {
  static constexpr int min_blocks = 1;

  struct Args {
    u16* matrix;
    const i64* count;
    i64 n_rows, row_words;
  };

  DEVICE static void run(const Args& args) {
    const i64 begin = greater(lesser(*args.count, args.n_rows), 0ll) * args.row_words;
    const i64 end = args.n_rows * args.row_words, step = 8ll * gridDim.x * blockDim.x;
    for (i64 first = begin / 8 * 8 + 8 * global_thread_index(); first < end; first += step) {
      if (begin <= first && first + 8 <= end) {
        store_vector(args.matrix + first, Vector<u16, 8>{});
      } else {
        for (i64 i = greater(first, begin); i < lesser(first + 8, end); ++i) args.matrix[i] = 0;
      }
    }
  }
};

}  // namespace fusefield
