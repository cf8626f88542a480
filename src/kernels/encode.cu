// Writes an encoding's output, or its tangent. A thread takes four consecutive elements, even
// across rows.
#include "fusefield/encodings/tree.cuh"

namespace fusefield {

template <typename Encoding, typename Real, typename Output>
struct Encode {
  static constexpr int min_blocks = 1;
  static constexpr int width = Encoding::width;

  struct Args {
    Batch batch;
    Output* outputs;
  };

  DEVICE static void run(const Args& args) {
    const u32 n_elements = args.batch.n_samples * width;
    for (u32 first = 4 * global_thread_index(); first < n_elements;
         first += 4 * gridDim.x * blockDim.x) {
      Vector<float, 4> values;
#pragma unroll
      for (u32 k = 0; k < 4; ++k) {
        const u32 element = lesser(first + k, n_elements - 1);
        const u32 row = width % 4 ? element / width : first / width;
        const u32 column = width % 4 ? element % width : first / 4 % ceil_div(width, 4) * 4 + k;
        const auto sample = Encoding::template sample<Real>(args.batch, row);
        values[k] = result_of(Encoding::Tree::value(sample, int(column)));
        if (!is_dual<Real> && sizeof(Output) > sizeof(typename Encoding::T)) {
          values[k] = round_to<typename Encoding::T>(values[k]);
        }
      }
      if (width % 4 == 0 || first + 4 <= n_elements) {
        store_vector(args.outputs + first, narrow<Output>(values));
      } else {
#pragma unroll
        for (int k = 0; k < 3; ++k) {
          if (first + k < n_elements) args.outputs[first + k] = from_float<Output>(values[k]);
        }
      }
    }
  }
};

}  // namespace fusefield
