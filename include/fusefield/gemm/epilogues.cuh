// What becomes of a thread's N sums before they are stored.
//
// An epilogue's `Pass` is made before the product, whose time hides its loads, and applied after.
// A forward pass leaves its slopes in the order in which threads hold them. The backward pass has
// the same tiles, so that each thread reads just what its counterpart wrote.
#pragma once

#include "fusefield/gemm/scale.cuh"
#include "fusefield/networks/activations.cuh"

namespace fusefield {

struct Place {
  int tile, first_column, thread, n_threads;

  // The thread's first of `n` items. The others follow at a distance of `n_threads`.
  template <typename Item>
  DEVICE Item* items(void* all, int n) const {
    return static_cast<Item*>(all) + i64(tile) * n * n_threads + thread;
  }
};

// For these one bit, whether the sum was above zero, tells the slope.
template <typename Activation>
constexpr bool has_two_slopes =
    is_same<Activation, ReLUActivation> || is_same<Activation, LeakyReLUActivation>;

template <typename Activation>
constexpr bool has_many_slopes =
    !has_two_slopes<Activation> && !is_same<Activation, NoneActivation>;

template <typename T, typename Activation, bool KeepsSlopes>
struct Activate {
  using Output = T;

  struct Args {
    void* slopes;
  };

  template <int N, typename Fragment>
  struct Pass {
    const Args& args;
    const Place place;

    DEVICE Pass(const Args& args, Place place) : args(args), place(place) {}

    DEVICE void apply(float (&sums)[N]) const {
      if constexpr (KeepsSlopes && has_two_slopes<Activation>) keep_signs(sums);
      constexpr int group = 16 / sizeof(T);
#pragma unroll
      for (int i = 0; i < N / group; ++i) {
        Vector<float, group> slopes;
#pragma unroll
        for (int j = 0; j < group; ++j) {
          const Taylor y = Activation::at(sums[i * group + j]);
          sums[i * group + j] = y.value;
          slopes[j] = y.slope;
        }
        if constexpr (KeepsSlopes && has_many_slopes<Activation>) {
          place.items<Vector<T, group>>(args.slopes, N / group)[i * place.n_threads] =
              narrow<T>(slopes);
        }
      }
    }

    DEVICE void keep_signs(const float (&sums)[N]) const {
      Vector<u32, N / 32> signs = {};
#pragma unroll
      for (int i = N - 1; i >= 0; --i) {
        // Unlike -x, 0 - x has no sign for either zero.
        signs[i / 32] = __funnelshift_l(__float_as_uint(__fsub_rn(0, sums[i])), signs[i / 32], 1);
      }
      *place.items<Vector<u32, N / 32>>(args.slopes, 1) = signs;
    }
  };
};

// From one layer's deltas, times its weights, to the deltas of the layer before.
template <typename T, typename Activation>
struct Differentiate {
  using Output = T;

  struct Args {
    void* slopes;
    const DeltaScale* from;
    DeltaScale* to;  // its `largest` starts at zero
  };

  template <int N, typename Fragment>
  struct Pass {
    const Args& args;
    const Place place;
    const DeltaScale from;
    const u32 largest_known;
    Vector<u32, N / 32> signs;

    DEVICE Pass(const Args& args, Place place)
        : args(args), place(place), from(*args.from), largest_known(__ldcg(&args.to->largest)) {
      if constexpr (has_two_slopes<Activation>) {
        signs = *place.items<Vector<u32, N / 32>>(args.slopes, 1);
      }
    }

    DEVICE void apply(float (&sums)[N]) const {
      const int shift = shift_for(from.largest);
      const float factor = power_of_two(shift);
      constexpr int group = 16 / sizeof(T);
      float largest = 0;
#pragma unroll
      for (int i = 0; i < N / group; ++i) {
        const Vector<float, group> slopes = slopes_of<group>(i);
#pragma unroll
        for (int j = 0; j < group; ++j) {
          float& delta = sums[i * group + j];
          delta *= factor * slopes[j];
          largest = fmaxf(largest, fabsf(delta));
        }
      }
      const u32 bits = warp_max(magnitude_bits(largest));
      if (lane_index() == 0 && bits > largest_known) atomicMax(&args.to->largest, bits);
      if (place.tile == 0 && place.thread == 0) args.to->unit = from.unit * power_of_two(-shift);
    }

    template <int Group>
    DEVICE Vector<float, Group> slopes_of(int i) const {
      if constexpr (has_many_slopes<Activation>) {
        const auto* own = place.items<Vector<T, Group>>(args.slopes, N / Group);
        return widen(load_vector<Group>(own[i * place.n_threads].values));
      } else {
        Vector<float, Group> slopes;
#pragma unroll
        for (int j = 0; j < Group; ++j) {
          const int bit = i * Group + j;
          const bool above = has_two_slopes<Activation> && signs[bit / 32] >> bit % 32 & 1;
          slopes[j] = above ? Activation::at(1).slope : Activation::at(-1).slope;
        }
        return slopes;
      }
    }
  };
};

// For a quantised layer. Each column has one factor that makes its sum a true value, and one that
// takes its activation to the range of `T`.
template <typename T, typename Activation>
struct Requantize {
  using Output = T;

  struct Args {
    const float* factors;  // as many as the tiles have columns
  };

  template <int N, typename Fragment>
  struct Pass {
    const float* const factors;

    DEVICE Pass(const Args& args, Place place)
        : factors(args.factors + 2 * (place.first_column + Fragment::first_column())) {}

    DEVICE void apply(float (&sums)[N]) const {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const Vector<float, 4> of_pair = load_vector<4>(factors + 2 * Fragment::column(i));
        sums[i] = of_pair[1] * Activation::at(of_pair[0] * sums[i]).value;
        sums[i + 1] = of_pair[3] * Activation::at(of_pair[2] * sums[i + 1]).value;
      }
    }
  };
};

// From a product with scaled deltas to a true gradient.
struct Unscale {
  using Output = float;

  struct Args {
    const DeltaScale* scale;
  };

  template <int N, typename Fragment>
  struct Pass {
    const float unit;

    DEVICE Pass(const Args& args, Place) : unit(args.scale->unit) {}

    DEVICE void apply(float (&sums)[N]) const {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] *= unit;
    }
  };
};

}  // namespace fusefield
