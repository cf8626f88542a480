// The forward pass of a grid and a small network in one, for tables that all fit in the cache.
//
// A thread looks all levels up for one sample, the first `NStaged` in copies in shared memory. A
// warp's 32 samples then become its rows of two tiles. From there on it is mlp_forward or
// quantized_mlp, whose results it equals.
#include "fusefield/grids/grid.cuh"
#include "fusefield/networks/forward.cuh"

namespace fusefield {

// Keeps nothing, but lends skip connections a tile's inputs.
struct InputLender : NoRecorder {
  static constexpr bool lends_inputs = true;
  Stash<true> inputs;

  DEVICE explicit InputLender(Stash<true> tile) : inputs(tile) {}

  template <int Columns>
  DEVICE Operand<Columns> load_inputs(int first) const {
    return inputs.load<Columns>(first);
  }
};

template <typename Shape, typename Encoding, typename Activation, typename OutputActivation,
          typename OutputType>
class FloatNetwork {
 public:
  using Args = WeightArgs;
  using Output = OutputType;
  static constexpr bool loses_nan = false;
  static_assert(Encoding::width <= chunk_columns && Shape::n_output_chunks == 1);

  DEVICE explicit FloatNetwork(const Args& args) : weights_(args) {}

  DEVICE void run(const Batch& batch, Rows<float> rows, Stash<true> inputs, Output* outputs) {
    InputLender lender(inputs);
    auto hidden = run_hidden_layers<Shape, Encoding, Activation>(
        batch, rows, inputs.load<Encoding::width>(0), weights_, lender, [](auto&, int) {});
    Sums<Shape::padded_outputs> sums;
    run_last_layer<Shape, Encoding>(sums, 0, weights_.acquire(Shape::output_panel(0)), hidden,
                                    batch, rows, weights_, lender);
#pragma unroll
    for (float& value : sums.values) value = OutputActivation::at(value).value;
    store_rows<Shape::n_outputs>(outputs, rows, 0, sums);
  }

 private:
  ResidentWeights<Shape> weights_;
};

// `Network` is a FloatNetwork or a QuantizedNetwork, and has the first `NetworkBytes` of shared
// memory.
template <typename Grid, int NLevels, int NStaged, typename Encoding, typename Network,
          int NetworkBytes>
struct GridNetwork {
  static constexpr int min_blocks = 1;
  using T = typename Encoding::T;
  static constexpr int F = Grid::n_features, width = Encoding::width;
  static constexpr int tile_bytes = tile_rows * width * sizeof(T);

  struct Args {
    Batch batch;
    typename Grid::Tables params;
    typename Network::Args network;
    T* features;  // null, or the planes in which to keep them
    typename Network::Output* outputs;
    int n_staged_params;
    ActiveLevels active;
    Level levels[NLevels];
  };

  DEVICE static void run(const Args& args) {
    const int n = args.batch.n_samples, n_active = args.active.count();
    const int own = threadIdx.x % group_threads, step = gridDim.x * blockDim.x;
    typename Grid::Position position;
    float next_probed = 0;
    const auto load = [&](int first) {
      const int sample = lesser(first + own, last_of(n));
      position = Grid::position(args.batch.x.values, sample);
      if constexpr (Network::loses_nan) next_probed = Network::probe(args.batch, sample);
    };
    int first = first_tile_of_group() * group_threads;
    load(first);
    char* tiles = shared_memory<char>() + NetworkBytes + 2 * group_index() * tile_bytes;
    T* staged = reinterpret_cast<T*>(shared_memory<char>() + NetworkBytes) + blockDim.x * width;
    if (NStaged)
      Grid::stage(staged, args.params + args.levels[0].first_param, args.n_staged_params);
    Network network(args.network);
    wait_for_copies<0>();
    __syncthreads();

    for (; first < n; first += step) {
      const Vector<T, width> features = look_up(args, staged, position, n_active);
      const float probed = next_probed;
      load(first + step);
      if (args.features && first + own < n) {
#pragma unroll
        for (int f = 0; f < NLevels * F; f += 2) {
          store_vector(args.features + (f * args.batch.stride + 2 * (first + own)),
                       load_vector<2>(features.values + f));
        }
      }
      write_row(tiles + lane_index() / 16 * tile_bytes, features);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        Rows<float> rows(0, n);
        rows.first = first + 32 * warp_in_group() + 16 * tile + lane_index() / 4;
        network.run(args.batch, rows, Stash<true>{tiles + tile * tile_bytes}, args.outputs);
      }
      if constexpr (Network::loses_nan) {
        __syncwarp();
        if (first + own < n) Network::mark(first + own, probed, args.outputs);
      }
    }
  }

  DEVICE static Vector<T, width> look_up(const Args& args, const T* staged,
                                         const typename Grid::Position& position, int n_active) {
    Vector<float, width> features = {};
    static_for<NLevels>([&](auto index) {
      constexpr int i = decltype(index)::value;
      if (i >= n_active) return;
      const Level& level = args.levels[i];
      const T* table = staged + (level.first_param - args.levels[0].first_param);
      const auto sums = Grid::interpolate(level, position, [&](u32 entry) {
        if (i < NStaged) return widen(load_vector<F>(table + entry * F));
        const auto found = Grid::load_entry(args.params, level, entry);
        return is_same<typename Grid::Tables, const T*> ? found : widen(narrow<T>(found));
      });
#pragma unroll
      for (int f = 0; f < F; ++f) features[i * F + f] = sums[f];
    });
    return narrow<T>(features);
  }

  // The encoding pads the features.
  DEVICE static void write_row(char* tile, const Vector<T, width>& features) {
    const Sample<T, float> sample = {nullptr, nullptr, features.values, nullptr, nullptr, 1, 0};
    const int row = 16 * warp_in_group() + lane_index() % 16;
#pragma unroll
    for (int column = 0; column < width; column += 8) {
      Vector<u32, 4> pairs;
#pragma unroll
      for (int k = 0; k < 4; ++k) pairs[k] = Encoding::packed_pair(sample, column + 2 * k);
      char* blocks = Blocked<tile_rows>{tile}.from_column(column).bytes;
      store_vector(reinterpret_cast<u32*>(blocks) + 4 * row, pairs);
    }
  }
};

}  // namespace fusefield
