// Writes the jets of an encoding's columns, with values rounded to `T`, and zeros past the batch's
// end. A thread takes one column of one sample.
#include "fusefield/jets/curve.cuh"

namespace fusefield {

template <typename T, typename Tree, typename Layout>
struct JetsEncode {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* x;
    const float* features;
    float* columns;
    SampleCount n_samples;
    int stride;
  };

  DEVICE static void run(const Args& args) {
    const i64 stride = args.stride;
    const int column = u32(global_thread_index()) / args.stride;
    const int i = u32(global_thread_index()) % args.stride;
    if (column >= Tree::width) return;
    float* jet = args.columns + column * Layout::count * stride + i;
    float laplacian = 0.f;
#pragma unroll 1
    for (int along = 0; along < Layout::n_inputs; ++along) {
      const CurveSample<Layout> sample = {args.x + i64(i) * Layout::n_inputs, args.features + i,
                                          stride, along};
      const Curve curve = i < int(args.n_samples) ? Tree::value(sample, column) : Curve(0.f);
      if (along == 0) jet[0] = round_to<T>(curve.value);
      jet[(1 + along) * stride] = curve.slope;
      if (Layout::sums(along)) laplacian += curve.curvature;
    }
    if (Layout::has_laplacian) jet[Layout::laplacian * stride] = laplacian;
  }
};

}  // namespace fusefield
