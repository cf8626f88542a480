// Attention's two kinds of product. On Hopper they run in the background until `finish`.
#pragma once

#include "fusefield/networks/tiles.cuh"

namespace fusefield {

DEVICE void sync_group() { sync_threads(1 + group_index(), group_threads); }

// A group's own rows, which it multiplies by one tile after another. Hopper keeps them in shared
// memory: ptxas 13.0 gives away the registers of a wgmma's operand that a loop does not change.
template <int Columns>
class Held {
 public:
  static constexpr int bytes = has_wgmma ? 2 * tile_rows * Columns : 0;  // for each group

  DEVICE explicit Held(char* place) : place_(place + group_index() * bytes) {}

  DEVICE void take(const Operand<Columns>& rows) {
    if constexpr (has_wgmma) {
      sync_group();
      Stash<true>{{place_}}.store(0, rows);
      publish_operands();
      sync_group();
    } else {
      rows_ = rows;
    }
  }

  // products = these rows times the tile's transpose.
  template <typename T, int Rows>
  DEVICE void start(Sums<Rows>& products, char* tile) {
#if FUSEFIELD_ARCH == 90
    constexpr int own_stride = Blocked<tile_rows>::column_stride;
    constexpr int stride = Blocked<Rows>::column_stride;
    const u64 own = operand_descriptor(place_, own_stride, block_bytes);
    const u64 streamed = operand_descriptor(tile, stride, block_bytes);
    wgmma_begin();
    static_for<Columns / 16>([&](auto step) {
      constexpr int k = 2 * decltype(step)::value;
      wgmma_from_shared<T, Rows, k != 0>(products.values, advance_descriptor(own, k * own_stride),
                                         advance_descriptor(streamed, k * stride));
    });
    wgmma_commit();
#else
    multiply<T, false, false>(products, rows_, {tile});
#endif
  }

 private:
  char* const place_;
  Operand<Columns> rows_;
};

// totals += weights times the tile, or in FP8 times its transpose.
template <typename T, int Columns, int Rows>
DEVICE void start_sum(Sums<Columns>& totals, Operand<Rows>& weights, char* tile) {
  constexpr bool is_plain = !is_same<T, float8>;
#if FUSEFIELD_ARCH == 90
  constexpr int stride = Blocked < is_plain ? Rows : Columns > ::column_stride;
  constexpr int k_stride = is_plain ? block_bytes : stride;
  constexpr int n_stride = is_plain ? stride : block_bytes;
  pin_all(weights.pairs);
  wgmma_begin();
  start_product<T, is_plain, true, k_stride, n_stride>(totals, weights, tile);
  wgmma_commit();
#else
  multiply<T, is_plain, true>(totals, weights, {tile});
#endif
}

// Keeps the compiler from moving accesses to these sums across a start or a finish.
template <int... Columns>
DEVICE void settle(Sums<Columns>&... sums) {
#if FUSEFIELD_ARCH == 90
  (pin_all(sums.values), ...);
#endif
}

// Waits for all products but the newest `Pending`. `sums` are the results that are read next.
template <int Pending, int... Columns>
DEVICE void finish(Sums<Columns>&... sums) {
#if FUSEFIELD_ARCH == 90
  wgmma_wait<Pending>();
#endif
  settle(sums...);
}

template <typename T, int Columns>
DEVICE Operand<Columns> rounded(const Sums<Columns>& sums) {
  Operand<Columns> operand;
#pragma unroll
  for (int i = 0; i < operand.n_pairs; ++i) {
    operand.pairs[i] = pack<T>(sums.values[2 * i], sums.values[2 * i + 1]);
  }
  return operand;
}

}  // namespace fusefield
