// Dual numbers: a value, and its derivative along one direction of the inputs.
//
// Code that is written for a `Real` gives first derivatives with float. With Dual, its tangents are
// the derivatives of those along the direction, which is all that a second backward pass needs.
#pragma once

#include "fusefield/common.cuh"

namespace fusefield {

struct Dual {
  float value, tangent;

  Dual() = default;
  DEVICE Dual(float value, float tangent = 0.f) : value(value), tangent(tangent) {}
};

template <typename Real>
constexpr bool is_dual = is_same<Real, Dual>;

// Whether a sample's terms are more than an upstream gradient times weights from 0 to 1.
template <typename Real>
constexpr bool has_derivatives = !is_same<Real, float>;

DEVICE Dual operator-(Dual a) { return {-a.value, -a.tangent}; }
DEVICE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
DEVICE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.tangent - b.tangent}; }
DEVICE Dual operator-(Dual a, float b) { return {a.value - b, a.tangent}; }
DEVICE Dual operator-(float a, Dual b) { return {a - b.value, -b.tangent}; }
DEVICE Dual operator*(Dual a, float b) { return {a.value * b, a.tangent * b}; }
DEVICE Dual operator*(float a, Dual b) { return b * a; }
DEVICE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.value * b.tangent + a.tangent * b.value};
}
DEVICE void operator+=(Dual& a, Dual b) { a = a + b; }

DEVICE float value_of(float x) { return x; }
DEVICE float value_of(Dual x) { return x.value; }

// The part that a pass in this type is run for.
DEVICE float result_of(float x) { return x; }
DEVICE float result_of(Dual x) { return x.tangent; }

// f(x) and f'(x), from the Taylor series of f at x's value.
DEVICE float evaluate(Taylor f, float) { return f.value; }
DEVICE Dual evaluate(Taylor f, Dual x) { return {f.value, f.slope * x.tangent}; }
DEVICE float differentiate(Taylor f, float) { return f.slope; }
DEVICE Dual differentiate(Taylor f, Dual x) { return {f.slope, f.curvature * x.tangent}; }

// Two arrays of one layout. `tangents` may be null, which stands for zeros.
template <typename T>
struct DualArray {
  T* values;
  T* tangents;

  template <typename Real, typename Index>
  DEVICE Real load(Index i) const {
    if constexpr (is_dual<Real>) {
      return {to_float(values[i]), tangents ? to_float(tangents[i]) : 0.f};
    } else {
      return to_float(values[i]);
    }
  }

  DEVICE void store(int i, float x) const { values[i] = x; }
  DEVICE void store(int i, Dual x) const { values[i] = x.value, tangents[i] = x.tangent; }
};

}  // namespace fusefield
