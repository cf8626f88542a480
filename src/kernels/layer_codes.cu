// Appends the encoded inputs, in 8 bits, to a quantised layer's inputs. A thread takes two.
#include "fusefield/gemm/elements.cuh"

namespace fusefield {

template <typename T>
struct QuantizeFeatures {
  static constexpr int min_blocks = 1;

  struct Args {
    const half* features;
    const float* factors;
    T* codes;
    i64 n_samples;
    u32 n_features, stride;
  };

  DEVICE static void run(const Args& args) {
    const u32 i = 2 * global_thread_index(), row = i / args.n_features,
              column = i % args.n_features;
    if (row >= args.n_samples) return;
    Vector<float, 2> values = widen(load_vector<2>(args.features + i));
    values[0] *= args.factors[column];
    values[1] *= args.factors[column + 1];
    store_vector(args.codes + i64(row) * args.stride + column, to_elements<T>(values));
  }
};

}  // namespace fusefield
