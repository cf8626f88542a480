// Takes a layer's jets through its biases and its activation, or their gradients back. A thread
// takes one neuron of one sample.
#include "fusefield/jets/curve.cuh"
#include "fusefield/networks/activations.cuh"

namespace fusefield {

// Values are rounded to `T`.
template <typename T, typename Activation, typename Layout, bool Backward>
struct JetsActivate {
  static constexpr int min_blocks = 1;

  struct Args {
    const float* sums;
    const float* biases;  // may be null
    float* results;       // backward, their gradients, which become those of the sums
    i64 n_neurons;
    i64 stride;
  };

  DEVICE static void run(const Args& args) {
    const u32 neuron = u32(global_thread_index()) / u32(args.stride);
    if (neuron >= args.n_neurons) return;
    const i64 first = global_thread_index() + neuron * (Layout::count - 1) * args.stride;
    const auto sum = [&](int channel) { return args.sums[first + channel * args.stride]; };
    const auto result = [&](int channel) -> float& {
      return args.results[first + channel * args.stride];
    };
    const float x = sum(0) + (args.biases ? args.biases[neuron] : 0.f);
    const float laplacian = Layout::has_laplacian ? sum(Layout::laplacian) : 0.f;
    const float of_laplacian = Backward && Layout::has_laplacian ? result(Layout::laplacian) : 0.f;
    const Taylor f = Activation::at(x);

    float squares = 0.f, through_slopes = 0.f;
#pragma unroll 4
    for (int input = 0; input < Layout::n_inputs; ++input) {
      const float slope = sum(1 + input), summed = Layout::sums(input) ? slope : 0.f;
      squares += summed * summed;
      if (Backward) through_slopes += result(1 + input) * slope;
      result(1 + input) =
          Backward ? result(1 + input) * f.slope + 2 * of_laplacian * f.curvature * summed
                   : f.slope * slope;
    }
    if constexpr (Backward) {
      float of_x = result(0) * f.slope + through_slopes * f.curvature;
      if (Layout::has_laplacian) {
        of_x += of_laplacian * (laplacian * f.curvature + squares * Activation::third(x));
        result(Layout::laplacian) = of_laplacian * f.slope;
      }
      result(0) = of_x;
    } else {
      if (Layout::has_laplacian)
        result(Layout::laplacian) = f.slope * laplacian + f.curvature * squares;
      result(0) = round_to<T>(f.value);
    }
  }
};

}  // namespace fusefield
