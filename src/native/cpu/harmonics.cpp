// Real spherical harmonics of (x, y, z) = 2 input - 1. Column l^2 + l + m is a constant, times the
// |m|-th derivative of Legendre's polynomial l at z, times the real (m >= 0) or imaginary part of
// (x + iy)^|m|.
#include <algorithm>

#include "encodings.h"
#include "loops.h"

namespace fusefield::cpu {
namespace {

constexpr int max_degree = 8;

float normalisation(int l, int order) {
  double square = (order ? 2 : 1) * (2 * l + 1) / (4 * M_PI);
  for (int k = l - order + 1; k <= l + order; ++k) square /= k;
  return order % 2 ? -sqrt(square) : sqrt(square);
}

struct Factors {
  float powers[max_degree][2][block_size];              // the real and the imaginary parts
  float polar[max_degree][max_degree + 1][block_size];  // [l][m], and zeros for m = l + 1

  Factors(const Tile& tile, const Inputs& inputs, int degree) {
    const int n = tile.n_samples;
    const auto input = [&](int axis) { return tile.x + inputs[axis] * block_size; };
    const float *u = input(0), *v = input(1), *w = input(2);
    std::fill_n(powers[0][0], n, 1.f);
    std::fill_n(powers[0][1], n, 0.f);
    for (int m = 1; m < degree; ++m) {
      for_each_lane(n, [=, last = powers[m - 1], next = powers[m]](int i) {
        const float x = 2 * u[i] - 1, y = 2 * v[i] - 1, real = last[0][i], imaginary = last[1][i];
        next[0][i] = real * x - imaginary * y;
        next[1][i] = real * y + imaginary * x;
      });
    }
    float diagonal = 1;
    for (int l = 0; l < degree; diagonal *= 2 * l + 1, ++l) {
      std::fill_n(polar[l][l], n, diagonal);
      std::fill_n(polar[l][l + 1], n, 0.f);
      for (int m = 0; m < l; ++m) {
        const float a = (2.f * l - 1) / (l - m), b = (l + m - 1.f) / (l - m);
        const float *last = polar[l - 1][m], *before = l > 1 ? polar[l - 2][m] : polar[0][1];
        for_each_lane(n, [=, next = polar[l][m]](int i) {
          next[i] = a * (2 * w[i] - 1) * last[i] - b * before[i];
        });
      }
    }
  }
};

struct SphericalHarmonics : Encoding {
  const Inputs inputs;
  const int degree;

  SphericalHarmonics(Inputs inputs, int degree)
      : Encoding(degree * degree), inputs(std::move(inputs)), degree(degree) {}

  void forward(const Tile& tile, float* values) const override {
    const auto factors = std::make_unique<Factors>(tile, inputs, degree);
    for (int l = 0; l < degree; ++l) {
      for (int m = -l; m <= l; ++m, values += block_size) {
        const float norm = normalisation(l, abs(m));
        const float *polar = factors->polar[l][abs(m)], *power = factors->powers[abs(m)][m < 0];
        for_each_lane(tile.n_samples, [=](int i) { values[i] = norm * polar[i] * power[i]; });
      }
    }
  }

  void backward(const Tile& tile, const float* upstream) const override {
    if (!tile.dL_dx) return;
    const auto factors = std::make_unique<Factors>(tile, inputs, degree);
    const auto add = [&](int axis, float scale, const float* polar, const float* power) {
      for_each_lane(tile.n_samples, [=, dL_dx = tile.dL_dx + inputs[axis] * block_size](int i) {
        dL_dx[i] += scale * upstream[i] * polar[i] * power[i];
      });
    };
    for (int l = 0; l < degree; ++l) {
      for (int m = -l; m <= l; ++m, upstream += block_size) {
        const int order = abs(m), part = m < 0;
        const float scale = 2 * normalisation(l, order);
        if (order < l) add(2, scale, factors->polar[l][order + 1], factors->powers[order][part]);
        if (order == 0) continue;
        const float* polar = factors->polar[l][order];
        add(0, scale * order, polar, factors->powers[order - 1][part]);
        add(1, scale * -m, polar, factors->powers[order - 1][!part]);
      }
    }
  }
};

}  // namespace

Node spherical_harmonics(Inputs inputs, int degree) {
  return std::make_shared<SphericalHarmonics>(std::move(inputs), degree);
}

}  // namespace fusefield::cpu
