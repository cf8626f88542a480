// Fourier features: for each frequency, a sine and a cosine of its product with all the inputs.
#pragma once

#include "fusefield/encodings/tree.cuh"
#include "fusefield/encodings/waves.cuh"

namespace fusefield {

// Threads read different rows, so this lies in global memory.
template <u32... Bits>
__device__ const u32 fourier_frequencies[sizeof...(Bits)] = {Bits...};

// `Bits` are the frequencies in float32, row by row.
template <typename Inputs, u32... Bits>
struct Fourier : Featureless {
  static constexpr int width = 2 * int(sizeof...(Bits)) / Inputs::count;

  template <typename S>
  DEVICE static typename S::Real value(const S& sample, int column) {
    const auto turns = turns_of(sample, column);
    return evaluate(wave(value_of(turns), column % 2), turns);
  }

  template <int Shares, typename S, typename Upstream>
  DEVICE static typename S::Real input_gradient(const S& sample, int input, int share,
                                                Upstream upstream) {
    typename S::Real sum = 0.f;
    if (const u32 axis = Inputs::axis_of(input); axis < Inputs::count) {
#pragma unroll 4
      for (int column = share; column < width; column += Shares) {
        const auto turns = turns_of(sample, column);
        sum += differentiate(wave(value_of(turns), column % 2), turns) * upstream(column) *
               frequency(column, axis);
      }
    }
    return sum;
  }

 private:
  DEVICE static float frequency(int column, int axis) {
    return __uint_as_float(fourier_frequencies<Bits...>[column / 2 * Inputs::count + axis]);
  }

  template <typename S>
  DEVICE static typename S::Real turns_of(const S& sample, int column) {
    typename S::Real turns = 0.f;
#pragma unroll 8
    for (int axis = 0; axis < Inputs::count; ++axis) {
      const auto x = sample.input(Inputs::at(axis));
      const float rate = frequency(column, axis);
      turns += evaluate(Taylor{part_of_a_turn(rate, value_of(x)), rate, 0.f}, x);
    }
    return turns;
  }
};

}  // namespace fusefield
