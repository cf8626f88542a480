// A quantised network's pass through one tile, in the layouts of networks/tiles.cuh.
//
// Codes go from one layer to the next in registers. A layer is computed a piece at a time, so that
// few sums are held at once, and more groups fit on a multiprocessor.
#pragma once

#include "fusefield/networks/forward.cuh"
#include "fusefield/quantized/pieces.cuh"

namespace fusefield {

template <typename Shape, typename Encoding, typename OutputActivation, typename Pieces>
class QuantizedNetwork {
  using Codes = typename Shape::Codes;
  // Two codes take the place of each 16-bit value.
  using Hidden = Operand<Shape::width / 2>;
  using FeatureCodes = Operand<Shape::n_feature_codes / 2>;

 public:
  using Features = Operand<Shape::n_inputs>;
  using Output = float;
  static constexpr int width = Shape::width;
  static constexpr bool couples_groups = Pieces::couples_groups;
  static constexpr bool shares_features = width > Shape::piece_rows;  // among several products
  static constexpr bool loses_nan = true;  // codes saturate, and int8 has none

  struct Args {
    QuantizedLayers layers;
    const float* feature_factors;
  };

  DEVICE explicit QuantizedNetwork(const Args& args)
      : pieces_(args.layers), feature_factors_(args.feature_factors) {}

  DEVICE void run(const Batch&, Rows<float> rows, Stash<true> inputs, float* outputs) {
    Features features = inputs.load<Shape::n_inputs>(0);
    run(rows, features, outputs, [] {});
  }

  template <typename Then>
  DEVICE void run(Rows<float> rows, Features& features, float* outputs, Then after_first_layer) {
    pieces_.begin_tile();
    FeatureCodes feature_codes;
    if constexpr (Shape::has_skips) feature_codes = to_codes(features, feature_factors_);

    Hidden hidden = hidden_layer<2 * Shape::n_inputs>(pieces_, [&](auto& sums, char* weights) {
      multiply<half, false, false>(sums, features, {weights});
    });
    after_first_layer();
#pragma unroll(Shape::n_layers <= 4 ? 4 : 1)
    for (int layer = 1; layer < Shape::n_layers; ++layer) {
      if (Shape::has_skips && Shape::skips(layer)) {
        hidden = next_layer(pieces_, joined<Shape::has_skips>(hidden, feature_codes));
      } else {
        hidden = next_layer(pieces_, hidden);
      }
    }

    auto inputs = joined<Shape::skips(Shape::n_layers)>(hidden, feature_codes);
    for_each_piece<Shape::padded_outputs, 8 * inputs.n_pairs>(
        pieces_, [&](auto& sums, char* weights) { multiply_codes(sums, inputs, weights); },
        [&](int first, auto& sums, const float* of_activations) {
#pragma unroll
          for (int v = 0; v < sums.n_values; ++v) {
            const float value = OutputActivation::at(sums.values[v]).value;
            sums.values[v] = of_activations[v / 4 * 8 + v % 2] * value;
          }
          store_rows<Shape::n_outputs>(outputs, rows, first, sums);
        });
  }

  DEVICE void finish() { pieces_.finish(); }

  // Zero, or NaN if an input is not finite.
  DEVICE static float probe(const Batch& batch, int sample) {
    const float* const x = row_of<Encoding::n_inputs>(batch.x.values, sample);
    float result = 0;
#pragma unroll 4
    for (int i = 0; i < Encoding::n_inputs; ++i) result = fmaf(x[i], 0, result);
    return result;
  }

  // Puts such a NaN over a sample's outputs, which must have been stored before.
  DEVICE static void mark(int sample, float probed, float* outputs) {
    if (probed == 0) return;
#pragma unroll 1
    for (int i = 0; i < Shape::n_outputs; ++i) {
      outputs[i64(sample) * Shape::n_outputs + i] = probed;
    }
  }

 private:
  // Register r of codes holds pairs `pair_of(r)` and `pair_of(r) + 2`; see packing.cuh.
  __device__ static constexpr int pair_of(int r) { return r / 2 * 4 + r % 2; }

  DEVICE static FeatureCodes to_codes(const Features& features, const float* factors) {
    FeatureCodes codes;
#pragma unroll
    for (int r = 0; r < Features::n_pairs / 2; ++r) {
      Vector<float, 4> values;
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        const Pair pair = unpack<half>(features.pairs[pair_of(r) + k]);
        const Vector<float, 2> of_pair = load_vector<2>(factors + column_of_pair(pair_of(r) + k));
        values[k] = of_pair[0] * pair.x, values[k + 1] = of_pair[1] * pair.y;
      }
      codes.pairs[r] = Codes::pack(values);
    }
    // The padding repeats them, as in `hidden_layer`.
#pragma unroll
    for (int r = Features::n_pairs / 2; r < codes.n_pairs; ++r) codes.pairs[r] = codes.pairs[r - 2];
    return codes;
  }

  template <bool Skips>
  DEVICE static auto joined(const Hidden& hidden, const FeatureCodes& features) {
    Operand<(Shape::width + Skips * Shape::n_feature_codes) / 2> both;
#pragma unroll
    for (int r = 0; r < both.n_pairs; ++r) {
      both.pairs[r] = r < hidden.n_pairs ? hidden.pairs[r] : features.pairs[r - hidden.n_pairs];
    }
    return both;
  }

  template <int K>
  DEVICE static Hidden next_layer(Pieces& pieces, Operand<K> inputs) {
    return hidden_layer<2 * K>(
        pieces, [&](auto& sums, char* weights) { multiply_codes(sums, inputs, weights); });
  }

  template <int WeightBytes, typename Multiply>
  DEVICE static Hidden hidden_layer(Pieces& pieces, Multiply multiply) {
    Hidden codes;
    for_each_piece<Shape::width, WeightBytes>(
        pieces, multiply, [&](int first, const auto& sums, const float* of_activations) {
#pragma unroll
          for (int r = 0; r < sums.n_pairs / 2; ++r) {
            // Neurons that only pad a layer meet weights of zero, so they repeat others' codes.
            // Constants would be as good, but ptxas 13.0 may lose those on their way to a wgmma.
            const int own = first + r / 2 * 16 < Shape::stored_width ? r : r - 2;
            Vector<float, 4> values;
#pragma unroll
            for (int k = 0; k < 4; ++k) {
              const int v = 2 * pair_of(own) + k / 2 * 4 + k % 2;
              values[k] = Shape::joins_factors ? sums.values[v]
                                               : of_activations[v / 4 * 8 + v % 2] *
                                                     Shape::Activation::at(sums.values[v]).value;
            }
            codes.pairs[first / 8 + r] =
                Shape::joins_factors ? Codes::pack_relu(values) : Codes::pack(values);
          }
        });
    return codes;
  }

  // Calls use(first neuron, sums after factor and bias, the thread's first factor of activations).
  template <int Neurons, int WeightBytes, typename Multiply, typename Use>
  DEVICE static void for_each_piece(Pieces& pieces, Multiply multiply, Use use) {
    static_for<ceil_div(Neurons, Shape::piece_rows)>([&](auto index) {
      constexpr int first = decltype(index)::value * Shape::piece_rows;
      constexpr int n = lesser(Neurons - first, Shape::piece_rows);
      char* const piece = pieces.take(first, n * (WeightBytes + Shape::factor_bytes));
      const float* const planes =
          reinterpret_cast<const float*>(piece + n * WeightBytes) + column_of_pair(0);
      Sums<n> sums;
      multiply(sums, piece);
#pragma unroll
      for (int v = 0; v < sums.n_values; v += 4) {
        const Vector<float, 2> factors = load_vector<2>(planes + 2 * v);
        const auto biases =
            Shape::has_bias ? load_vector<2>(planes + n + 2 * v) : Vector<float, 2>{};
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          sums.values[v + k] = fmaf(factors[k % 2], sums.values[v + k], biases[k % 2]);
        }
      }
      use(first, sums, static_cast<const float*>(__builtin_assume_aligned(planes + 2 * n, 8)));
    });
  }

  template <int N, int K>
  DEVICE static void multiply_codes(Sums<N>& sums, Operand<K>& codes, char* weights) {
    if constexpr (is_same<Codes, Float8Codes>) {
      multiply<float8, false, false>(sums, codes, {weights});
    } else {
      constexpr int k_stride = Blocked<N>::column_stride;
      u32 integers[N / 2];
#if FUSEFIELD_ARCH == 90
      const u64 descriptor = operand_descriptor(weights, k_stride, block_bytes);
      pin_all(codes.pairs);
      wgmma_begin();
      static_for<K / 16>([&](auto step) {
        constexpr int k = decltype(step)::value;
        for_each_wgmma_piece<N>([&](auto first, auto width) {
          constexpr int n = decltype(first)::value;
          wgmma_int8<decltype(width)::value, k != 0>(
              integers + n / 2, codes.pairs + 4 * k,
              advance_descriptor(descriptor, 2 * k * k_stride + n / 8 * block_bytes));
        });
      });
      wgmma_commit();
      wgmma_wait<0>();
      pin_all(integers);
      pin_all(codes.pairs);
#else
      for (u32& sum : integers) sum = 0;
      const int lane = lane_index();
      const char* row = weights + lane / 16 * block_bytes + lane / 8 % 2 * k_stride + lane % 8 * 16;
#pragma unroll
      for (int k = 0; k < K / 16; ++k) {
#pragma unroll
        for (int n = 0; n < N / 16; ++n) {
          u32 blocks[4];
          load_four_blocks<false>(blocks, row, 2 * k * k_stride + 2 * n * block_bytes);
          mma_int8(integers + 8 * n, codes.pairs + 4 * k, blocks);
          mma_int8(integers + 8 * n + 4, codes.pairs + 4 * k, blocks + 2);
        }
      }
#endif
#pragma unroll
      for (int v = 0; v < N / 2; ++v) sums.values[v] = int(integers[v]);
    }
  }

  Pieces pieces_;
  const float* const feature_factors_;
};

}  // namespace fusefield
