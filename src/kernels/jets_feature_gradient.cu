// Carries the gradient of an encoding's jets down its tree, to those of the grids' features. A
// thread takes one feature of one sample.
//
// The gradients (a, b, c) of a curve's value, slope and curvature travel as the curve (c, b / 2,
// a). A product with a sibling then does to them what its backward pass must.
#include "fusefield/jets/curve.cuh"

namespace fusefield {

template <typename Tree, typename Layout, int NFeatures>
struct JetsFeatureGradient {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* x;
    const float* features;
    const float* upstream;
    float* gradients;
    SampleCount n_samples;
    int stride;
  };

  DEVICE static void run(const Args& args) {
    const i64 stride = args.stride;
    const int feature = u32(global_thread_index()) / args.stride;
    const int i = u32(global_thread_index()) % args.stride;
    if (feature >= NFeatures || i >= int(args.n_samples)) return;
    float* jet = args.gradients + feature * Layout::count * stride + i;
    float of_value = 0.f;
#pragma unroll 1
    for (int along = 0; along < Layout::n_inputs; ++along) {
      const CurveSample<Layout> sample = {args.x + i64(i) * Layout::n_inputs, args.features + i,
                                          stride, along};
      const Curve found = Tree::feature_gradient(sample, feature, [=](int column) {
        const float* given = args.upstream + column * Layout::count * stride + i;
        return Curve(Layout::sums(along) ? given[Layout::laplacian * stride] : 0.f,
                     0.5f * given[(1 + along) * stride], along == 0 ? given[0] : 0.f);
      });
      of_value += found.curvature;
      jet[(1 + along) * stride] = 2 * found.slope;
      if (Layout::is_first_summed(along)) jet[Layout::laplacian * stride] = found.value;
    }
    jet[0] = of_value;
  }
};

}  // namespace fusefield
