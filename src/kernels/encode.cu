// Writes an encoding's output, or its tangent. A thread takes `N` consecutive elements, even
// across rows.
#include "fusefield/encodings/tree.cuh"

namespace fusefield {

template <typename Encoding, typename Real, typename Output, int N>
struct Encode {
  static constexpr int min_blocks = 1;
  using T = typename Encoding::T;
  static constexpr int width = Encoding::width;
  // The columns whose elements a thread can take from the feature planes in pairs.
  static constexpr int n_paired = is_dual<Real> || width % N ? 0 : Encoding::n_verbatim / N * N;

  struct Args {
    Batch batch;
    Output* outputs;
  };

  DEVICE static void run(const Args& args) {
    const u32 n_elements = args.batch.n_samples * width;
    for (u32 first = N * global_thread_index(); first < n_elements;
         first += N * gridDim.x * blockDim.x) {
      const bool is_paired = n_paired > 0 && first_column(first) < n_paired;
      const Vector<float, N> values =
          is_paired ? read_pairs(args.batch, first) : compute(args.batch, first, n_elements);
      if (width % N == 0 || first + N <= n_elements) {
        store_vector(args.outputs + first, narrow<Output>(values));
      } else {
#pragma unroll
        for (int k = 0; k < N - 1; ++k) {
          if (first + k < n_elements) args.outputs[first + k] = from_float<Output>(values[k]);
        }
      }
    }
  }

 private:
  // Where `N` divides the width, in a form that shows the compiler the column's low bits.
  DEVICE static u32 first_column(u32 first) { return first / N % ceil_div(width, N) * N; }

  DEVICE static Vector<float, N> read_pairs(const Batch& batch, u32 first) {
    const T* features = Encoding::sample(batch, first / width).features;
    Vector<float, N> values;
#pragma unroll
    for (int k = 0; k < N; k += 2) {
      const auto pair = widen(load_vector<2>(features + (first_column(first) + k) * batch.stride));
      values[k] = pair[0], values[k + 1] = pair[1];
    }
    return values;
  }

  DEVICE static Vector<float, N> compute(const Batch& batch, u32 first, u32 n_elements) {
    Vector<float, N> values;
#pragma unroll
    for (u32 k = 0; k < N; ++k) {
      const u32 element = lesser(first + k, n_elements - 1);
      const u32 row = width % N ? element / width : first / width;
      const u32 column = width % N ? element % width : first_column(first) + k;
      const auto sample = Encoding::template sample<Real>(batch, row);
      values[k] = result_of(Encoding::Tree::value(sample, int(column)));
    }
    return values;
  }
};

}  // namespace fusefield
