// Real spherical harmonics of (x, y, z) = 2 input - 1, which is not normalised. Column
// l^2 + l + m is a constant, times the |m|-th derivative of Legendre's polynomial l at z, times the
// real (m >= 0) or imaginary part of (x + iy)^|m|.
//
// The columns share most of their work, so a thread computes all and keeps those it is asked for.
#pragma once

#include "fusefield/encodings/tree.cuh"

namespace fusefield {

template <int Degree, typename Inputs>
struct SphericalHarmonics : Featureless {
  static constexpr int width = Degree * Degree;

  template <typename S, typename Real = typename S::Real>
  DEVICE static Real value(const S& sample, int column) {
    const Factors<Real> f(sample);
    Real result = 0.f;
    for_each_column([&](int index, int l, int m, float norm) {
      const Real harmonic =
          norm * f.polar[l][greater(m, -m)] * (m < 0 ? f.imaginary[-m] : f.real[m]);
      result = index == column ? harmonic : result;
    });
    return result;
  }

  template <int Shares, typename S, typename Upstream, typename Real = typename S::Real>
  DEVICE static Real input_gradient(const S& sample, int input, int share, Upstream upstream) {
    const u32 axis = Inputs::axis_of(input);
    if (axis >= 3 || share > 0) return 0.f;
    const Factors<Real> f(sample);
    Real by_x = 0.f, by_y = 0.f, by_z = 0.f;
    for_each_column([&](int index, int l, int m, float norm) {
      const int order = greater(m, -m);
      const Real weight = 2 * norm * upstream(index);
      if (order < l) by_z += weight * f.polar[l][order + 1] * (m < 0 ? f.imaginary[-m] : f.real[m]);
      if (order > 0) {
        const Real outer = weight * float(order) * f.polar[l][order];
        by_x += outer * (m < 0 ? f.imaginary[order - 1] : f.real[order - 1]);
        by_y += outer * (m < 0 ? f.real[order - 1] : -f.imaginary[order - 1]);
      }
    });
    return axis == 0 ? by_x : axis == 1 ? by_y : by_z;
  }

 private:
  template <typename Real>
  struct Factors {
    Real real[Degree], imaginary[Degree];
    Real polar[Degree][Degree];  // [l][m] for m <= l

    template <typename S>
    DEVICE explicit Factors(const S& sample) {
      const auto axis = [&](int d) { return 2.f * sample.input(Inputs::at(d)) - 1.f; };
      const Real x = axis(0), y = axis(1), z = axis(2);
#pragma unroll
      for (int m = 0; m < Degree; ++m) {
        real[m] = m ? real[m - 1] * x - imaginary[m - 1] * y : 1.f;
        imaginary[m] = m ? real[m - 1] * y + imaginary[m - 1] * x : 0.f;
        polar[m][m] = m ? (2.f * m - 1) * polar[m - 1][m - 1] : 1.f;
#pragma unroll
        for (int l = 1; l < Degree; ++l) {
          if (l > m) polar[l][m] = (2.f * l - 1) / (l - m) * z * polar[l - 1][m];
          if (l > m + 1) polar[l][m] += -(l + m - 1.f) / (l - m) * polar[l - 2][m];
        }
      }
    }
  };

  __device__ static constexpr float normalisation(int l, int order) {
    double square = (order ? 2 : 1) * (2 * l + 1) / (4 * 3.14159265358979323846);
    for (int k = l - order + 1; k <= l + order; ++k) square /= k;
    double root = 1;
    for (int step = 0; step < 40; ++step) root = (root + square / root) / 2;
    return float(order % 2 ? -root : root);
  }

  template <typename Visit>
  DEVICE static void for_each_column(Visit visit) {
    static_for<Degree>([&](auto band) {
      constexpr int l = decltype(band)::value;
      static_for<2 * l + 1>([&](auto position) {
        constexpr int m = decltype(position)::value - l;
        constexpr float norm = normalisation(l, m < 0 ? -m : m);
        visit(l * l + l + m, l, m, norm);
      });
    });
  }
};

}  // namespace fusefield
