// A *jet* is a number with its slope by each of a model's inputs, and perhaps its Laplacian. Those
// are its *channels*, in that order, and each is a plane of `stride` samples.
//
// An encoding's tree takes jets through one input at a time, as a `Curve`.
#pragma once

#include "fusefield/encodings/tree.cuh"

namespace fusefield {

// `Summed` is the InputList of the Laplacian, which may be empty.
template <int NInputs, typename Summed>
struct Channels {
  static constexpr int n_inputs = NInputs, laplacian = 1 + NInputs;
  static constexpr bool has_laplacian = Summed::count > 0;
  static constexpr int count = laplacian + has_laplacian;

  DEVICE static bool sums(int input) {
    return has_laplacian && Summed::axis_of(input) < u32(Summed::count);
  }
  DEVICE static bool is_first_summed(int input) { return has_laplacian && input == Summed::at(0); }
};

// A value, and two derivatives by one input.
struct Curve {
  float value, slope, curvature;

  Curve() = default;
  DEVICE Curve(float value, float slope = 0.f, float curvature = 0.f)
      : value(value), slope(slope), curvature(curvature) {}
};

DEVICE Curve operator*(float a, Curve b) { return {a * b.value, a * b.slope, a * b.curvature}; }
DEVICE Curve operator+(Curve a, Curve b) {
  return {a.value + b.value, a.slope + b.slope, a.curvature + b.curvature};
}
DEVICE Curve operator-(Curve a, Curve b) { return a + -1.f * b; }
DEVICE Curve operator*(Curve a, Curve b) {
  return {a.value * b.value, a.value * b.slope + a.slope * b.value,
          a.value * b.curvature + 2 * a.slope * b.slope + a.curvature * b.value};
}
DEVICE void operator+=(Curve& a, Curve b) { a = a + b; }

DEVICE float value_of(Curve x) { return x.value; }
DEVICE Curve evaluate(Taylor f, Curve x) {
  return {f.value, f.slope * x.slope, f.slope * x.curvature + f.curvature * x.slope * x.slope};
}

// One sample along one of its inputs.
template <typename Layout>
struct CurveSample {
  using Real = Curve;
  const float* x;
  const float* features;  // the sample's place in the jets of the grids' features
  i64 stride;
  int along;

  DEVICE Curve input(int i) const { return {x[i], float(i == along)}; }

  // Only the sum over all inputs matters, so the first takes the feature's whole Laplacian.
  DEVICE Curve feature(int number) const {
    const float* jet = features + number * Layout::count * stride;
    return {jet[0], jet[(1 + along) * stride],
            Layout::is_first_summed(along) ? jet[Layout::laplacian * stride] : 0.f};
  }
};

template <typename Inputs, int FirstFeature, int Width>
struct GridJets : GridFeatures<Inputs, FirstFeature, Width, 0, 0> {
  template <typename S>
  DEVICE static Curve value(const S& sample, int column) {
    return sample.feature(FirstFeature + column);
  }
};

}  // namespace fusefield
