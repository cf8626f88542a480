// A whole quantised network, from the encoding to the outputs, in the tiles of mlp_forward.cu.
//
// Codes go from one layer to the next in registers. A layer is computed a piece at a time, so that
// few sums are held at once, and more groups fit on a multiprocessor.
#include "fusefield/networks/forward.cuh"
#include "fusefield/quantized/pieces.cuh"

namespace fusefield {

template <typename Shape, typename Encoding, typename OutputActivation, typename Pieces>
struct QuantizedMlp {
  using Codes = typename Shape::Codes;
  // Two codes take the place of each 16-bit value.
  using Hidden = Operand<Shape::width / 2>;
  using FeatureCodes = Operand<Shape::n_feature_codes / 2>;
  using Features = Operand<Shape::n_inputs>;

  static constexpr int min_blocks = 1;
  // Grid features only need loading. A few of them are held for the next tile.
  static constexpr bool loads_ahead = !Encoding::reads_inputs && Shape::n_inputs <= 64;

  struct Args {
    Batch batch;
    QuantizedLayers layers;
    const float* feature_factors;
    float* outputs;
  };

  DEVICE static void run(const Args& args) {
    const int n = args.batch.n_samples, step = gridDim.x * (blockDim.x / group_threads);
    // Groups that share streamed weights all go on for as long as their block's first does.
    const int lead = Pieces::couples_groups ? group_index() * gridDim.x : 0;
    prefetch_inputs<Encoding, float>(args.batch, first_tile_of_group());
    Features features;
    if constexpr (loads_ahead) features = encode(args, first_tile_of_group());
    Pieces pieces(args.layers);
    for (int tile = first_tile_of_group(); tile - lead < ceil_div(n, tile_rows); tile += step) {
      prefetch_inputs<Encoding, float>(args.batch, tile + step);
      pieces.begin_tile();
      run_tile(args, tile, tile + step, features, pieces);
    }
    pieces.finish();
  }

 private:
  DEVICE static Features encode(const Args& args, int tile) {
    const Rows<float> rows(tile, args.batch.n_samples);
    return encode_chunk<Encoding, Shape::n_inputs>(args.batch, rows, 0);
  }

  DEVICE static void run_tile(const Args& args, int tile, int next_tile, Features& features,
                              Pieces& pieces) {
    const Rows<float> rows(tile, args.batch.n_samples);
    const float probes[2] = {probe(args.batch, rows.sample(0)), probe(args.batch, rows.sample(1))};
    if constexpr (!loads_ahead) features = encode(args, tile);
    FeatureCodes feature_codes;
    if constexpr (Shape::has_skips) feature_codes = to_codes(features, args.feature_factors);

    Hidden hidden = hidden_layer<2 * Shape::n_inputs>(pieces, [&](auto& sums, char* weights) {
      multiply<half, false, false>(sums, features, {weights});
    });
    if constexpr (loads_ahead) features = encode(args, next_tile);
#pragma unroll 1
    for (int layer = 1; layer < Shape::n_layers; ++layer) {
      if (Shape::has_skips && Shape::skips(layer)) {
        hidden = next_layer(pieces, joined<Shape::has_skips>(hidden, feature_codes));
      } else {
        hidden = next_layer(pieces, hidden);
      }
    }

    auto inputs = joined<Shape::skips(Shape::n_layers)>(hidden, feature_codes);
    for_each_piece<Shape::padded_outputs, 8 * inputs.n_pairs>(
        pieces, [&](auto& sums, char* weights) { multiply_codes(sums, inputs, weights); },
        [&](int first, auto& sums, const float* of_activations) {
          const float zeros[2] = {zero_or_nan(probes[0]), zero_or_nan(probes[1])};
#pragma unroll
          for (int v = 0; v < sums.n_values; ++v) {
            const float value = OutputActivation::at(sums.values[v]).value;
            sums.values[v] = fmaf(of_activations[v / 4 * 8 + v % 2], value, zeros[v / 2 % 2]);
          }
          store_rows<Shape::n_outputs>(args.outputs, rows, first, sums);
        });
  }

  // Codes saturate, and int8 has no NaN. A sample's four lanes share its inputs, and each gets a
  // number that is finite only if all of its own are.
  DEVICE static float probe(const Batch& batch, int sample) {
    constexpr int n = Encoding::n_inputs, run = n % 2 || n <= 4 ? 1 : 2;
    const float* const x = row_of<n>(batch.x.values, sample);
    float result;
#pragma unroll 16
    for (int first = 0; first < n; first += 4 * run) {
      const int column = first + run * (threadIdx.x % 4);
      const auto values =
          load_vector<run>(x + (first + 4 * run > n ? lesser(column, n - run) : column));
#pragma unroll
      for (int i = 0; i < run; ++i) result = first + i ? fmaf(values[i], 0, result) : values[i];
    }
    return result;
  }

  DEVICE static float zero_or_nan(float probed) {
    const u32 faults = __ballot_sync(all_lanes, magnitude_bits(probed) >= 0x7f800000);
    return faults >> lane_index() / 4 * 4 & 15 ? __uint_as_float(0x7fffffff) : 0;
  }

  // Register r of codes holds pairs `pair_of(r)` and `pair_of(r) + 2`; see packing.cuh.
  __device__ static constexpr int pair_of(int r) { return r / 2 * 4 + r % 2; }

  DEVICE static FeatureCodes to_codes(const Features& features, const float* factors) {
    FeatureCodes codes = {};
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
            Vector<float, 4> values;
#pragma unroll
            for (int k = 0; k < 4; ++k) {
              const int v = 2 * pair_of(r) + k / 2 * 4 + k % 2;
              values[k] = Shape::joins_factors ? __saturatef(sums.values[v])
                                               : of_activations[v / 4 * 8 + v % 2] *
                                                     Shape::Activation::at(sums.values[v]).value;
            }
            codes.pairs[first / 8 + r] =
                Shape::joins_factors ? Codes::pack_shares(values) : Codes::pack(values);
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
};

}  // namespace fusefield
