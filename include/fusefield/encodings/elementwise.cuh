// Encodings in which each input has its own run of columns: Identity, Frequency, TriangleWave and
// OneBlob. Each is a `Wave` that gives column k of one input, with its derivatives.
#pragma once

#include "fusefield/encodings/tree.cuh"
#include "fusefield/encodings/waves.cuh"

namespace fusefield {

template <typename Wave, typename Inputs>
struct Elementwise : Featureless {
  static constexpr int width = Inputs::count * Wave::n_columns;

  template <typename S>
  DEVICE static typename S::Real value(const S& sample, Column column) {
    const u32 axis = u32(column.index) / Wave::n_columns, k = u32(column.index) % Wave::n_columns;
    const int residue = Wave::n_columns % 8 ? k : column.residue;
    const auto x = sample.input(Inputs::at(axis));
    return evaluate(Wave::at(value_of(x), Column(k, residue, column.is_strided)), x);
  }

  template <int Shares, typename S, typename Upstream>
  DEVICE static typename S::Real input_gradient(const S& sample, int input, int share,
                                                Upstream upstream) {
    typename S::Real sum = 0.f;
    if (const u32 axis = Inputs::axis_of(input); axis < Inputs::count) {
      const auto x = sample.input(input);
#pragma unroll 8
      for (int k = share; k < Wave::n_columns; k += Shares) {
        sum += differentiate(Wave::at(value_of(x), k), x) * upstream(axis * Wave::n_columns + k);
      }
    }
    return sum;
  }
};

// Reals cannot be template arguments, so these are float32 bit patterns.
template <u32 Scale, u32 Offset>
struct Identity {
  static constexpr int n_columns = 1;

  DEVICE static Taylor at(float x, int) {
    const float scale = __uint_as_float(Scale);
    if (scale == 1.f && Offset == 0) return {x, 1.f, 0.f};
    return {__fadd_rn(__fmul_rn(x, scale), __uint_as_float(Offset)), scale, 0.f};
  }
};

template <int NFrequencies>
struct Frequency {
  static constexpr int n_columns = 2 * NFrequencies;

  DEVICE static Taylor at(float x, int k) {
    const float frequency = power_of_two(k / 2);
    return wave(0.5f * frequency * x, k % 2, pi * frequency);
  }
};

template <int NFrequencies>
struct TriangleWave {
  static constexpr int n_columns = NFrequencies;

  DEVICE static Taylor at(float x, int k) {
    const float frequency = power_of_two(k - 1);
    const float turns = fmaf(frequency, x, 0.25f * k);
    const float phase = turns - floorf(turns);
    return {4 * fabsf(phase - 0.5f) - 1, (phase < 0.5f ? -4 : 4) * frequency, 0.f};
  }
};

// A bin is the difference of a cumulative distribution between its edges; for `EdgePeriod` see
// OneBlob in specs/encoding.py.
template <int NBins, int EdgePeriod>
struct OneBlob {
  static constexpr int n_columns = NBins;

  DEVICE static Taylor at(float x, Column k) {
    constexpr bool has_carry = EdgePeriod > 0;
    if (!k.is_strided || NBins < 16 || (has_carry && EdgePeriod < NBins)) return bin(x, k);
    // A blob covers three bins, so of those that are 8 apart only one can be other than zero, but
    // for the carry. A network's thread holds just such bins, and so evaluates one for all.
    const u32 window = u32(__float2int_rd(x * NBins)) - 2;
    const int candidate =
        k == NBins - 1 && has_carry ? k.index : (window + (k.residue - window) % 8) % NBins;
    const Taylor found = bin(x, candidate);
    return k == candidate ? found : Taylor{};
  }

 private:
  DEVICE static Taylor bin(float x, int k) {
    int upper_edge = k + 1;
    if constexpr (EdgePeriod > 0) upper_edge -= (k + 1) & (EdgePeriod - 1) ? 0 : EdgePeriod;
    const Taylor upper = cumulative(x, upper_edge), lower = cumulative(x, k);
    const float carry = x != x ? x : EdgePeriod > 0 && k == NBins - 1;  // saturation would hide NaN
    return {upper.value - lower.value + carry, upper.slope - lower.slope,
            upper.curvature - lower.curvature};
  }

  // The mass below `edge` of the blobs at x - 1, x and x + 1, but for a constant.
  DEVICE static Taylor cumulative(float x, int edge) {
    const float offset = edge * (1.f / NBins) - x;
    if constexpr (NBins == 1) {
      const Taylor a = one_blob(offset - 1), b = one_blob(offset), c = one_blob(offset + 1);
      return {a.value + b.value + c.value, a.slope + b.slope + c.slope,
              a.curvature + b.curvature + c.curvature};
    } else {
      // Only the nearest blob straddles the edge. The others count as a whole or not at all.
      const float nearest = offset > 0.5f ? 1.f : offset < -0.5f ? -1.f : 0.f;
      const Taylor blob = one_blob(offset - nearest);
      return {blob.value + nearest, blob.slope, blob.curvature};
    }
  }

  DEVICE static Taylor one_blob(float offset) {
    const float s = __saturatef(fmaf(offset, 0.5f * NBins, 0.5f));
    const float bump = s * (1 - s);
    return {s * s * s * fmaf(s, fmaf(s, 6.f, -15.f), 10.f), -15.f * NBins * bump * bump,
            15.f * NBins * NBins * bump * (1 - 2 * s)};
  }
};

}  // namespace fusefield
