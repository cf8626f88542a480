// A whole network's forward pass, from the encoding to the outputs.
//
// A block per multiprocessor holds the weights. Its groups take tiles independently of each other,
// so one group's loads and activations overlap another's products.
#include "fusefield/networks/forward.cuh"
#include "fusefield/networks/weight_gradients.cuh"

namespace fusefield {

template <typename Shape, typename Encoding, typename Activation, typename OutputActivation,
          typename Weights, typename Recording, typename Output, int SharedBytes>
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
    const auto encode = [&](int tile) {
      return encode_first_chunk<Encoding>(args.batch, Rows<float>(tile, n));
    };
    const int first_tile = first_tile_of_group();
    prefetch_inputs<Encoding, float>(args.batch, first_tile);
    decltype(encode(0)) first_chunk;
    if constexpr (loads_ahead) first_chunk = encode(first_tile);
    Weights weights(args.weights);
    Recording recorder(args.records, nullptr);
    const int left = for_each_tile<float>(first_tile, n, [&](int tile, int next_tile) {
      prefetch_inputs<Encoding, float>(args.batch, next_tile);
      const Rows<float> rows(tile, n);
      recorder.begin_tile(tile);
      if constexpr (!loads_ahead) first_chunk = encode(tile);
      auto hidden = run_hidden_layers<Shape, Encoding, Activation>(
          args.batch, rows, first_chunk, weights, recorder, [](auto&, int) {});
      if constexpr (loads_ahead) first_chunk = encode(next_tile);
      for_each_chunk<Shape::padded_outputs>([&](int first, auto columns) {
        Sums<decltype(columns)::value> outputs;
        weights.template begin_layer<float>(outputs, Shape::n_layers * Shape::width + first, hidden,
                                            weights.acquire(Shape::output_panel(first)));
        weights.release();
#pragma unroll
        for (float& value : outputs.values) value = OutputActivation::at(value).value;
        store_rows<Shape::n_outputs>(args.outputs, rows, first, outputs);
      });
      return true;
    });
    weights.finish(has_fewer_tiles<float>(left, n));
  }
};

}  // namespace fusefield
