// Renders rays through radiance/field.py's model, with no sample ever leaving the chip.
//
// A thread follows one ray, and takes another when that has ended. It looks its sample up in the
// grid, and passes the features through shared memory to its warp's rows of the two networks.
#include "fusefield/grids/grid.cuh"
#include "fusefield/networks/forward.cuh"
#include "fusefield/rays/walker.cuh"

namespace fusefield {

template <typename Sizes, typename Inputs, typename Hidden, typename Output>
struct FrameNetwork {
  using Shape = Sizes;
  using Encoding = Inputs;

  template <typename Weights, int Columns>
  DEVICE static Sums<16> run(const Batch& batch, Rows<float> rows, Operand<Columns> first_chunk,
                             Weights& weights) {
    NoRecorder recorder;
    auto hidden = run_hidden_layers<Shape, Encoding, Hidden>(batch, rows, first_chunk, weights,
                                                             recorder, [](auto&, int) {});
    Sums<16> outputs;
    weights.template begin_layer<float>(outputs, Shape::n_layers * Shape::width, hidden,
                                        weights.acquire(Shape::output_panel(0)));
#pragma unroll
    for (float& value : outputs.values) value = Output::at(value).value;
    return outputs;
  }
};

template <typename Grid, int NLevels, typename Geometry, typename Views, typename Colour,
          int Threads, int SharedBytes>
struct RadianceFrame {
  static constexpr int min_blocks = 1;
  static constexpr int F = Grid::n_features, n_features = 16;
  static constexpr int n_colour_inputs = Colour::Shape::n_inputs;
  static constexpr int stride = Threads + 8;  // spreads a warp's four planes over all banks
  using GeometryWeights = ResidentWeights<typename Geometry::Shape>;
  using ColourWeights = ResidentWeights<typename Colour::Shape, GeometryWeights::bytes>;

  struct Exchange {
    Vector<float, 4> outputs[Threads];  // the colour, and then the density
    u32 features[ceil_div(NLevels * F, 2)][stride];
    u32 views[(n_colour_inputs - n_features) / 2][stride];
    Point points[Threads];
    Vector<u32, 4> votes[2][Threads / group_threads];
  };
  static_assert(ColourWeights::bytes + sizeof(Exchange) == SharedBytes);

  struct Args {
    const float *origins, *directions;
    i64 n_rays, width;  // of the picture, whose rays are handed out in tiles
    u32* n_taken_tiles;
    const half* table;
    WeightArgs geometry, colour;
    float* results;  // for each ray its colour, opacity and depth
    Gaps gaps;
    int is_unbounded, has_high_range;
    float max_log_density, least_light;
    Level levels[NLevels];
  };

  static constexpr int tile_width = 8, tile_rays = 32;
  // Lanes take new rays, and their samples go through the networks, once so many are waiting.
  static constexpr int enough_idle = 16, enough_ready = 16;
  enum State { idle, walking, ready };

  struct Pixel {
    Walker walker;
    State state = idle;
    i64 index;
    float sums[5], thickness;
  };

  // What is left of a warp's tile.
  struct Supply {
    u32 tile, n_taken = tile_rays;
    bool is_exhausted = false;
  };

  DEVICE static Exchange& exchange() {
    return *reinterpret_cast<Exchange*>(shared_memory<char>() + ColourWeights::bytes);
  }

  DEVICE static void run(const Args& args) {
    GeometryWeights geometry(args.geometry);
    ColourWeights colour(args.colour);
    Pixel pixel;
    Supply supply;
    for (int round = 0;; round ^= 1) {
      find_samples(args, pixel, supply);
      const float reach = look_up(args, pixel);
      if (!any_in_group(pixel.state == ready, round)) return;
      shade(geometry, colour);
      if (pixel.state == ready) add_sample(args, pixel, reach);
    }
  }

  DEVICE static void find_samples(const Args& args, Pixel& pixel, Supply& supply) {
    const auto lanes = [&](State state) { return __ballot_sync(all_lanes, pixel.state == state); };
    while (true) {
      if (const u32 idlers = lanes(idle); __popc(idlers) >= enough_idle && !supply.is_exhausted) {
        take_rays(args, pixel, supply, idlers);
      }
      if (pixel.state == walking) {
        if (pixel.walker.has_ended()) {
          finish(args, pixel);
        } else if (pixel.walker.try_step(args.gaps)) {
          pixel.state = ready;
        }
      }
      if (__popc(lanes(ready)) >= enough_ready || (supply.is_exhausted && !lanes(walking))) return;
    }
  }
  static_assert(enough_idle + enough_ready <= 33, "lanes could wait for each other");

  DEVICE static void take_rays(const Args& args, Pixel& pixel, Supply& supply, u32 idlers) {
    if (supply.n_taken >= tile_rays) {
      const u32 tile = lane_index() ? 0 : atomicAdd(args.n_taken_tiles, 1u);
      supply = {__shfl_sync(all_lanes, tile, 0), 0};
    }
    const u32 n_across = ceil_div<u32>(args.width, tile_width);
    const i64 top = i64(supply.tile / n_across) * (tile_rays / tile_width);
    supply.is_exhausted = top * args.width >= args.n_rays;
    const u32 k = supply.n_taken + __popc(idlers & ((1u << lane_index()) - 1));
    supply.n_taken += __popc(idlers);
    // In blocks of 4 x 4, so that rays which start together are neighbours.
    const u32 x = supply.tile % n_across * tile_width + k % 4 + k / 16 % 2 * 4;
    const i64 index = (top + k / 4 % 4 + k / 32 * 4) * args.width + x;
    if (pixel.state != idle || k >= tile_rays || x >= args.width || index >= args.n_rays) return;
    pixel = {{}, walking, index};
    pixel.walker.ray = Ray::load(args.origins, args.directions, index);
    pixel.walker.begin(args.gaps);

    Point view;
#pragma unroll
    for (int d = 0; d < 3; ++d) view[d] = pixel.walker.ray.direction[d] / 2 + 0.5f;
    const Sample<half, float> sample = {view.values};
    const auto input = [&](int column) {
      return column < Views::width ? Views::Tree::value(sample, column) : 1.f;
    };
#pragma unroll
    for (int column = 0; column < n_colour_inputs - n_features; column += 2) {
      exchange().views[column / 2][threadIdx.x] = pack<half>(input(column), input(column + 1));
    }
  }

  // Returns how many times the inner cube must grow to hold the sample.
  DEVICE static float look_up(const Args& args, const Pixel& pixel) {
    if (pixel.state != ready) return 1.f;
    Point point = pixel.walker.ray.at(pixel.walker.middle());
    const float reach = fmaxf(2 * largest_coordinate(point), 1.f);
    const float factor = args.is_unbounded ? (1 - 0.5f / reach) / reach : 1.f;
#pragma unroll
    for (int d = 0; d < 3; ++d) point[d] = point[d] * factor + 0.5f;
    if (Geometry::Encoding::reads_inputs) exchange().points[threadIdx.x] = point;
    const auto position = Grid::position(point.values, 0);
#pragma unroll 1
    for (int i = 0; i < NLevels; ++i) {
      with_known_indexing(args.levels[i], [&](const Level& level) {
        const auto cell = Grid::locate(level, position);
        const auto fetch = [&](u32 entry) { return Grid::load_entry(args.table, level, entry); };
        auto sum = Grid::template interpolate_side<0>(level, cell, 0, fetch)[0];
        if constexpr (Grid::Reads::n_sides == 2) {
          const auto upper = Grid::template interpolate_side<0>(level, cell, 1, fetch)[0];
#pragma unroll
          for (int f = 0; f < F; ++f) sum[f] += upper[f];
        }
        half* planes = reinterpret_cast<half*>(exchange().features);
        store_features<1>(planes, stride, level.first_feature, threadIdx.x, &sum);
      });
    }
    return reach;
  }

  // Hopper's products need all four warps. The barrier also publishes each warp's features.
  DEVICE static bool any_in_group(bool is_true, int round) {
    const int group = group_index();
    Vector<u32, 4>& votes = exchange().votes[round][group];
    const u32 of_warp = __ballot_sync(all_lanes, is_true);
    if (lane_index() == 0) votes[warp_in_group()] = of_warp;
    sync_threads(1 + group, group_threads);
    const Vector<u32, 4> all = votes;
    return all[0] | all[1] | all[2] | all[3];
  }

  // Rows without a sample hold anything, which reaches no other row.
  DEVICE static void shade(GeometryWeights& geometry, ColourWeights& colour) {
    Exchange& shared = exchange();
    const Batch batch = {{shared.points[0].values}, shared.features, {}, {}, {}, Threads, stride};
    const int own = lane_index() % 4;
#pragma unroll
    for (int first = 0; first < 32; first += 16) {
      Rows<float> rows(0, Threads);
      rows.first = threadIdx.x / 32 * 32 + first + lane_index() / 4;
      const auto encoded = encode_first_chunk<typename Geometry::Encoding>(batch, rows);
      const Sums<16> features = Geometry::run(batch, rows, encoded, geometry);
      Operand<n_colour_inputs> inputs;
#pragma unroll
      for (int i = 0; i < inputs.n_pairs; ++i) {
        inputs.pairs[i] = i < 4 ? pack<half>(features.values[2 * i], features.values[2 * i + 1])
                                : shared.views[(i - 4) / 2 * 4 + own][rows.sample(i)];
      }
      const Sums<16> colours = Colour::run(batch, rows, inputs, colour);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float* outputs = shared.outputs[rows.sample(row)].values;
        if (own < 2) outputs[2 * own] = colours.values[2 * row];
        if (own == 0)
          outputs[1] = colours.values[2 * row + 1], outputs[3] = features.values[2 * row];
      }
    }
    __syncwarp();
  }

  DEVICE static void add_sample(const Args& args, Pixel& pixel, float reach) {
    const Vector<float, 4> outputs = exchange().outputs[threadIdx.x];
    const float log_density = outputs[3] > args.max_log_density ? args.max_log_density : outputs[3];
    const float length = pixel.walker.end - pixel.walker.start;
    const float thickness = expf(log_density) * length * fast_reciprocal(reach * reach);
    const float weight = expf(-pixel.thickness) * -expm1f(-thickness);
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      const float x = outputs[c];
      pixel.sums[c] += weight * (args.has_high_range ? fmaxf(x, 0.f) + log1pf(expf(-fabsf(x)))
                                                     : SigmoidActivation::at(x).value);
    }
    pixel.sums[3] += weight;
    pixel.sums[4] += weight * pixel.walker.middle();
    pixel.thickness += thickness;
    pixel.state = walking;
    if (expf(-pixel.thickness) < args.least_light) finish(args, pixel);
  }

  DEVICE static void finish(const Args& args, Pixel& pixel) {
    pixel.sums[4] /= fmaxf(pixel.sums[3], 0x1p-23f);
#pragma unroll
    for (int c = 0; c < 5; ++c) args.results[5 * pixel.index + c] = pixel.sums[c];
    pixel.state = idle;
  }
};

}  // namespace fusefield
