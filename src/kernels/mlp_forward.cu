// A whole network's forward pass, from the encoding to the outputs.
//
// A block per multiprocessor holds the weights. Its groups take tiles independently of each other,
// so one group's loads and activations overlap another's products. A group may take several `Tiles`
// at once, since mma.sync otherwise waits for shared memory to deliver the weights.
#include "fusefield/networks/forward.cuh"
#include "fusefield/networks/weight_gradients.cuh"

namespace fusefield {

template <typename Shape, typename Encoding, typename Activation, typename OutputActivation,
          typename Weights, typename Recording, typename Output, int Tiles, int SharedBytes>
struct MlpForward {
  static constexpr int min_blocks = 1;
  static_assert(Weights::bytes == SharedBytes);
  // Grid features only need loading. Beside a few outputs, registers hold the next tile's.
  static constexpr bool loads_ahead = !Encoding::reads_inputs && Shape::padded_outputs == 16;

  struct Args {
    Batch batch;
    WeightArgs weights;
    Output* outputs;
    WeightGradientArgs records;
  };

  DEVICE static void run(const Args& args) {
    const int n = args.batch.n_samples;
    // Each of these stands for `Tiles` samples, and so a tile of them for as many tiles.
    const int n_bundles = ceil_div(n, Tiles);
    const auto encode = [&](int tile) {
      return encode_first_chunk<Encoding, Tiles>(args.batch, Rows<float>(Tiles * tile, n));
    };
    const auto prefetch = [&](int tile) {
#pragma unroll
      for (int i = 0; i < Tiles; ++i)
        prefetch_inputs<Encoding, float>(args.batch, Tiles * tile + i);
    };
    const int first_tile = first_tile_of_group();
    prefetch(first_tile);
    decltype(encode(0)) first_chunk;
    if constexpr (loads_ahead) first_chunk = encode(first_tile);
    Weights weights(args.weights);
    Recording recorder(args.records, nullptr);
    const int left =
        for_each_tile<float>(first_tile, n_bundles, [&](int tile, int next_tile) INLINED {
          prefetch(next_tile);
          const Rows<float> rows(Tiles * tile, n);
          recorder.begin_tile(tile);
          if constexpr (!loads_ahead) first_chunk = encode(tile);
          auto hidden = run_hidden_layers<Shape, Encoding, Activation>(
              args.batch, rows, first_chunk, weights, recorder, [](auto&, int) {});
          if constexpr (loads_ahead) first_chunk = encode(next_tile);
          for_each_chunk<Shape::padded_outputs>([&](int first, auto columns) {
            Sums<decltype(columns)::value, Tiles> outputs;
            char* panel = weights.acquire(Shape::output_panel(first));
            run_last_layer<Shape, Encoding>(outputs, first, panel, hidden, args.batch, rows,
                                            weights, recorder);
            weights.release();
#pragma unroll
            for (float& value : outputs.values) value = OutputActivation::at(value).value;
#pragma unroll
            for (int i = 0; i < Tiles; ++i) {
              store_rows<Shape::n_outputs>(args.outputs, rows.tiles_later(i), first,
                                           outputs.of_tile(i));
            }
          });
          return true;
        });
    weights.finish(has_fewer_tiles<float>(left, n_bundles));
  }
};

}  // namespace fusefield
