// A network's weights in shared memory: all at once if they fit, else a panel at a time.
#pragma once

#include "fusefield/block_copy.cuh"
#include "fusefield/copy_ring.cuh"
#include "fusefield/dual.cuh"
#include "fusefield/networks/shape.cuh"

namespace fusefield {

// Rounds float32 parameters and lays them out as panels. `n_warps` warps take a patch at a time,
// so that both their loads and their stores are in runs.
template <typename Shape>
DEVICE void write_panels(typename Shape::T* panels, const float* params, int warp, int n_warps) {
  const u32 row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 4;
  for_each_loaded<2>(
      warp, Shape::n_patches, n_warps,
      [&](int index) {
        const Patch patch = Shape::patch(index);
        const float* upper = params + (patch.source + row * patch.matrix_columns + column);
        return Vector<Vector<float, 4>, 2>{load_vector<4>(upper),
                                           load_vector<4>(upper + 8 * patch.matrix_columns)};
      },
      [&](int index, const auto& halves) {
        const Patch patch = Shape::patch(index);
        const u32 upper =
            patch.destination + (column / 8 * patch.panel_rows + row) * 8 + column % 8;
        store_vector(panels + upper, narrow<typename Shape::T>(halves[0]));
        store_vector(panels + upper + 64, narrow<typename Shape::T>(halves[1]));
      });
}

struct WeightArgs {
  const float* params;
  void* panels;  // for StreamedWeights, after their order
};

// Biases lie `Offset` bytes into shared memory, each as three 16-bit numbers that add up to it.
// Tensor cores add those faster than threads could load them. A barrier must follow the
// constructor.
template <typename Shape, int Offset>
class Biases {
  using T = typename Shape::T;

 public:
  // compute-sanitizer takes a product to read 16 different columns, where this one reads 8 twice.
  static constexpr int bytes = Offset + (Shape::has_bias ? 16 * (Shape::n_biases + 128) : 0);

  DEVICE explicit Biases(const float* params) {
    for (int i = threadIdx.x; Shape::has_bias && i < Shape::n_biases; i += blockDim.x) {
      Vector<float, 8> parts = {params[Shape::n_weights + i]};
      parts[1] = parts[0] - round_to<T>(parts[0]);
      parts[2] = parts[1] - round_to<T>(parts[1]);
      store_vector(shared_memory<T>() + Offset / 2 + 8 * i, narrow<T>(parts));
    }
  }

  // sums = the biases from `first_bias` on, if there are any, plus a product. Tangents get none.
  template <typename Real, int N, int K, int Tiles, typename Meanwhile = NothingMeanwhile>
  DEVICE void begin_layer(Sums<N, Tiles>& sums, int first_bias, Operand<K, Tiles>& operand,
                          char* panel, Meanwhile meanwhile = {}) const {
    const u32 ones = pack<T>(1.f, 1.f);
    BiasTerm<Tiles> bias = {{}, shared_memory<char>() + Offset + 16 * first_bias};
    for (int tile = 0; tile < Tiles; ++tile) {
      bias.ones.set_tile(tile, {ones, is_dual<Real> ? 0 : ones});
    }
    multiply<T, false, false, Shape::has_bias>(sums, operand, {panel}, bias, meanwhile);
  }
};

// They start `Offset` bytes into shared memory. A product takes up to `part_columns` columns of a
// matrix, between `acquire` and `release`.
template <typename Shape, int Offset = 0>
class ResidentWeights : public Biases<Shape, Offset + 2 * Shape::n_weights> {
  using T = typename Shape::T;

 public:
  static constexpr int part_columns = 128;

  DEVICE explicit ResidentWeights(const WeightArgs& args) : ResidentWeights::Biases(args.params) {
    write_panels<Shape>(shared_memory<T>() + Offset / 2, args.params, threadIdx.x / 32,
                        blockDim.x / 32);
    publish_operands();
    __syncthreads();
  }

  DEVICE char* acquire(Panel panel) {
    return shared_memory<char>() + Offset + panel.offset * sizeof(T);
  }

  DEVICE void release() {}
  DEVICE void finish(bool) {}
};

// The panels in the order in which a tile needs them, if it goes `Forward` through the hidden
// layers, `Backward` through them as far as layer `Lowest`, and on `ToInputs`.
template <typename Shape, int PartColumns, bool Forward, bool Backward, int Lowest, bool ToInputs>
struct PanelOrder {
  static constexpr int part_columns = PartColumns;

  // Returns their number. `order` may be null.
  DEVICE static constexpr int list(Panel* order) {
    constexpr int n_layers = Shape::n_layers;
    constexpr int n_rounds = Backward && Shape::n_output_chunks > 1 ? 2 : 1;
    List list = {order, 0};
    for (int layer = 0; Forward && layer < n_layers; ++layer) {
      list.add_own(layer);
      list.add_skipping(layer);
    }
    for (int i = 0; i < n_rounds * Shape::n_output_chunks; ++i) {
      list.add(Shape::output_panel(i % Shape::n_output_chunks * chunk_columns));
    }
    for (int layer = n_layers - 1; Backward && layer > Lowest; --layer) {
      if (ToInputs) list.add_skipping(layer);
      list.add_own(layer);
    }
    if (ToInputs) list.add_skipping(0), list.add_own(0);
    return list.size;
  }

 private:
  static constexpr int input_part = lesser(PartColumns, chunk_columns);

  struct List {
    Panel* panels;
    int size;

    DEVICE constexpr void add(Panel panel) {
      if (panels) panels[size] = panel;
      ++size;
    }

    DEVICE constexpr void add_columns(int layer, int first, int n_columns, int part) {
      for (int i = 0; i < n_columns; i += part) {
        add(Shape::panel(layer, first + i, lesser(part, n_columns - i)));
      }
    }

    DEVICE constexpr void add_own(int layer) {
      add_columns(layer, 0, Shape::own_columns(layer), layer ? PartColumns : input_part);
    }

    DEVICE constexpr void add_skipping(int layer) {
      if (!Shape::skips(layer)) return;
      add_columns(layer, Shape::own_columns(layer), Shape::n_inputs, input_part);
    }
  };
};

// What pack_weights writes.
template <typename Shape, typename Order>
struct PackedWeights {
  static constexpr int n_steps = Order::list(nullptr);
  Panel order[ceil_div(n_steps, 16) * 16];  // whole cache lines
  typename Shape::T panels[Shape::n_weights];
};

// Copies packed panels while earlier ones are in use. All groups of the block must acquire them in
// their `Order`, and they meet after each.
//
// Every other group lags a panel behind, so that its products hide the others' activations.
template <typename Shape, typename Order, int Groups, int Slots, int SlotBytes,
          typename Ring = CopyRing<Slots, SlotBytes>>
class StreamedWeights : public Biases<Shape, Ring::bytes> {
  using Packed = PackedWeights<Shape, Order>;
  static constexpr int lag = Slots > 2, n_ahead = Slots - 1 - lag;

 public:
  static constexpr int part_columns = Order::part_columns;

  DEVICE explicit StreamedWeights(const WeightArgs& args)
      : StreamedWeights::Biases(args.params),
        packed_(*static_cast<const Packed*>(args.panels)),
        next_(packed_.order[0]) {
    for (int i = !copies_in_background; i < n_ahead; ++i) fetch(), start_next_copy();
    pass();
    if (lags()) pass();
  }

  DEVICE char* acquire(Panel) {
    fetch();
    return shared_memory<char>() + slot_ * SlotBytes;
  }

  DEVICE void release() {
    meet();
    slot_ = slot_ + 1 < Slots ? slot_ + 1 : 0;
  }

  // A group that had a tile fewer than others must still copy its share of their panels.
  DEVICE void finish(bool had_fewer_tiles) {
#pragma unroll 1
    for (int i = had_fewer_tiles * Packed::n_steps + lag - lags(); i > 0; --i) pass();
    for (int i = 0; i < n_ahead; ++i) ring_.template wait_for_oldest<0>();
  }

 private:
  DEVICE static bool lags() { return lag && group_index() % 2; }

  // A copy through registers holds them during a product only. It ends just before a barrier, and
  // one in the background starts after it.
  DEVICE void fetch() {
    if constexpr (!copies_in_background) copy_.fetch(take_next());
  }

  // A turn without a product.
  DEVICE void pass() { fetch(), meet(); }

  DEVICE void meet() {
    if constexpr (!copies_in_background) start_next_copy();
    ring_.template wait_for_oldest<n_ahead - 1>();
    publish_operands();
    sync_threads(15, Groups * group_threads);
    if constexpr (copies_in_background) start_next_copy();
  }

  // Threads copy a whole slot faster than they could test for a panel's end.
  DEVICE void start_next_copy() {
    if constexpr (has_wgmma) {
      const int n_bytes = 2 * next_.size;
      ring_.start(take_next(), n_bytes);
    } else {
      if constexpr (copies_in_background) copy_.fetch(take_next());
      copy_.put(ring_.next());
      commit_copies();
      ring_.advance();
    }
  }

  DEVICE const char* take_next() {
    // On these, the widest networks have no register left in which to hold `next_`.
    constexpr bool reads_anew = FUSEFIELD_ARCH == 86 || FUSEFIELD_ARCH == 89;
    const auto* panel = packed_.panels + (reads_anew ? packed_.order[step_] : next_).offset;
    step_ = step_ + 1 < Packed::n_steps ? step_ + 1 : 0;
    next_ = packed_.order[step_];
    return reinterpret_cast<const char*>(panel);
  }

  const Packed& packed_;
  Panel next_;
  BlockCopy<Groups * group_threads, SlotBytes> copy_;
  Ring ring_;
  int step_ = 0, slot_ = 0;
};

}  // namespace fusefield
