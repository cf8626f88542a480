// A whole quantised network, from the encoding to the outputs, in the tiles of mlp_forward.cu.
#include "fusefield/quantized/network.cuh"

namespace fusefield {

template <typename Encoding, typename Network>
struct QuantizedMlp {
  using Features = typename Network::Features;

  static constexpr int min_blocks = 1;
  // A few features are loaded during the tile before theirs, which beats asking the cache for them.
  // Inputs take twice the registers, since they arrive in float32.
  static constexpr bool loads_ahead = Encoding::reads_inputs
                                          ? Encoding::width <= 32 && Network::width <= 64
                                          : Encoding::width <= 64;

  struct Args {
    Batch batch;
    typename Network::Args network;
    float* outputs;
  };

  DEVICE static void run(const Args& args) {
    const int n = args.batch.n_samples, step = gridDim.x * (blockDim.x / group_threads);
    // Groups that share streamed weights all go on for as long as their block's first does.
    const int lead = Network::couples_groups ? group_index() * gridDim.x : 0;
    Features features;
    float probed;
    const auto load = [&](int tile) {
      const Rows<float> rows(tile, n);
      probed = probe_share(args.batch, rows);
      features = encode_chunk<Encoding, Encoding::width>(args.batch, rows, 0);
      if constexpr (has_wgmma && Network::shares_features) hide_constants(features, rows);
    };
    if constexpr (loads_ahead) {
      load(first_tile_of_group());
    } else {
      prefetch_inputs<Encoding, float>(args.batch, first_tile_of_group());
    }
    Network network(args.network);
    for (int tile = first_tile_of_group(); tile - lead < ceil_div(n, tile_rows); tile += step) {
      if constexpr (!loads_ahead) {
        prefetch_inputs<Encoding, float>(args.batch, tile + step);
        load(tile);
      }
      const bool is_any_bad = __any_sync(all_lanes, probed != 0);
      network.run({tile, n}, features, args.outputs, [&] {
        if (loads_ahead) load(tile + step);
      });
      if (is_any_bad) {
        const int in_warp = tile * tile_rows + 16 * warp_in_group() + lane_index();
        const int sample = lane_index() < 16 ? in_warp : n;
        __syncwarp();
        if (sample < args.batch.n_samples) {
          Network::mark(sample, Network::probe(args.batch, sample), args.outputs);
        }
      }
    }
    network.finish();
  }

  // ptxas 13.0 sets the constants of an operand that several wgmma share, such as an encoding's
  // padding, only in time for the last. It cannot know that a sample's sign is zero.
  DEVICE static void hide_constants(Features& features, Rows<float> rows) {
#pragma unroll
    for (int i = 0; i < features.n_pairs; ++i)
      features.pairs[i] ^= opaque(rows.first + i % 2) >> 31;
  }

  // Network::probe for the thread's share of its rows' inputs. An encoding that copies its inputs
  // loads just those anyway.
  DEVICE static float probe_share(const Batch& batch, Rows<float> rows) {
    constexpr int n = Encoding::n_inputs, run = n % 2 || n <= 4 ? 1 : 2;
    float results[2] = {};
#pragma unroll 16
    for (int first = 0; first < n; first += 4 * run) {
      const int own = first + run * (threadIdx.x % 4);
      const int column = first + 4 * run > n ? lesser(own, n - run) : own;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto values = load_vector<run>(row_of<n>(batch.x.values, rows.sample(row)) + column);
#pragma unroll
        for (int i = 0; i < run; ++i) results[row] = fmaf(values[i], 0, results[row]);
      }
    }
    return results[0] + results[1];
  }
};

}  // namespace fusefield
