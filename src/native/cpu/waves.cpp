// Encodings in which each input has its own run of columns, and waves across all inputs.
#include <algorithm>

#include "encodings.h"
#include "fusefield/encodings/waves.cuh"
#include "fusefield/optimizers/math.cuh"
#include "loops.h"

namespace fusefield::cpu {
namespace {

// `wave_of(k)` is the function from an input to the value and slope of its k-th column.
template <typename WaveOf>
struct Elementwise : Encoding {
  const Inputs inputs;
  const int n_columns;
  const WaveOf wave_of;

  Elementwise(Inputs given, int n_columns, WaveOf wave_of)
      : Encoding(given.size() * n_columns),
        inputs(std::move(given)),
        n_columns(n_columns),
        wave_of(wave_of) {}

  void forward(const Tile& tile, float* values) const override {
    for (const int input : inputs) {
      const float* x = tile.x + input * block_size;
      for (int k = 0; k < n_columns; ++k, values += block_size) {
        for_each_lane(tile.n_samples,
                      [=, wave = wave_of(k)](int i) { values[i] = wave(x[i]).value; });
      }
    }
  }

  void backward(const Tile& tile, const float* upstream) const override {
    if (!tile.dL_dx) return;
    for (const int input : inputs) {
      const float* x = tile.x + input * block_size;
      float* dL_dx = tile.dL_dx + input * block_size;
      for (int k = 0; k < n_columns; ++k, upstream += block_size) {
        for_each_lane(tile.n_samples, [=, wave = wave_of(k)](int i) {
          dL_dx[i] += wave(x[i]).slope * upstream[i];
        });
      }
    }
  }
};

template <typename WaveOf>
Node elementwise(Inputs inputs, int n_columns, WaveOf wave_of) {
  return std::make_shared<Elementwise<WaveOf>>(std::move(inputs), n_columns, wave_of);
}

struct Fourier : Encoding {
  const Inputs inputs;
  const std::vector<std::vector<float>> frequencies;

  Fourier(Inputs given, std::vector<std::vector<float>> rows)
      : Encoding(2 * rows.size()), inputs(std::move(given)), frequencies(std::move(rows)) {}

  void forward(const Tile& tile, float* values) const override {
    alignas(64) float turns[block_size];
    for (const auto& row : frequencies) {
      find_turns(tile, row, turns);
      for_each_lane(tile.n_samples, [=, turns = &turns[0]](int i) {
        values[i] = wave(turns[i], false).value;
        values[block_size + i] = wave(turns[i], true).value;
      });
      values += 2 * block_size;
    }
  }

  void backward(const Tile& tile, const float* upstream) const override {
    if (!tile.dL_dx) return;
    alignas(64) float turns[block_size];
    for (const auto& row : frequencies) {
      find_turns(tile, row, turns);
      for_each_lane(tile.n_samples, [=, turns = &turns[0]](int i) {
        turns[i] = wave(turns[i], false).slope * upstream[i] +
                   wave(turns[i], true).slope * upstream[block_size + i];
      });
      for (size_t d = 0; d < inputs.size(); ++d) {
        for_each_lane(tile.n_samples,
                      [dL_dx = tile.dL_dx + inputs[d] * block_size, dL_dturns = &turns[0],
                       rate = row[d]](int i) { dL_dx[i] += rate * dL_dturns[i]; });
      }
      upstream += 2 * block_size;
    }
  }

  void find_turns(const Tile& tile, const std::vector<float>& row, float* turns) const {
    std::fill_n(turns, tile.n_samples, 0.f);
    for (size_t d = 0; d < inputs.size(); ++d) {
      for_each_lane(tile.n_samples, [=, x = tile.x + inputs[d] * block_size, rate = row[d]](int i) {
        turns[i] += part_of_a_turn(rate, x[i]);
      });
    }
  }
};

// The mass below `edge` of the blobs at x - 1, x and x + 1, but for a constant.
Taylor mass_below(float edge, float x, float n_bins) {
  Taylor mass{};
  for (int shift = -1; shift <= 1; ++shift) {
    const float u = clamp_between(n_bins * (edge - x + shift), -1, 1), bump = 1 - u * u;
    mass.value += u * polynomial(u * u, 3.f / 16, -10.f / 16, 15.f / 16);
    mass.slope -= 15.f / 16 * n_bins * bump * bump;
  }
  return mass;
}

}  // namespace

Node identity(Inputs inputs, float scale, float offset) {
  return elementwise(std::move(inputs), 1, [=](int) {
    return [=](float x) { return Taylor{x * scale + offset, scale, 0}; };
  });
}

Node frequency(Inputs inputs, int n_frequencies) {
  return elementwise(std::move(inputs), 2 * n_frequencies, [](int k) {
    return [rate = ldexpf(0.5f, k / 2), is_cosine = float(k % 2)](float x) {
      return wave(rate * x, is_cosine != 0, 2 * pi * rate);
    };
  });
}

Node fourier(Inputs inputs, std::vector<std::vector<float>> frequencies) {
  return std::make_shared<Fourier>(std::move(inputs), std::move(frequencies));
}

Node triangle_wave(Inputs inputs, int n_frequencies) {
  return elementwise(std::move(inputs), n_frequencies, [](int k) {
    return [rate = ldexpf(0.5f, k), shift = 0.25f * k](float x) {
      const float turns = rate * x + shift, phase = turns - floorf(turns);
      return Taylor{4 * fabsf(phase - 0.5f) - 1, (phase < 0.5f ? -4 : 4) * rate, 0};
    };
  });
}

// For `edge_period`, see OneBlob in specs/encoding.py.
Node one_blob(Inputs inputs, int n_bins, int edge_period) {
  return elementwise(std::move(inputs), n_bins, [=](int k) {
    const int upper_edge = edge_period && (k + 1) % edge_period == 0 ? k + 1 - edge_period : k + 1;
    const float bins = n_bins, carry = edge_period && k == n_bins - 1;
    return [=, low = k / bins, high = upper_edge / bins](float x) {
      const Taylor upper = mass_below(high, x, bins), lower = mass_below(low, x, bins);
      return Taylor{upper.value - lower.value + carry, upper.slope - lower.slope, 0};
    };
  });
}

}  // namespace fusefield::cpu
