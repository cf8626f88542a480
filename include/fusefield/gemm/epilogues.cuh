// What becomes of a thread's N sums before they are stored.
//
// An epilogue's `Pass` is made before the product, whose time hides its loads, and applied after.
#pragma once

#include "fusefield/gemm/place.cuh"
#include "fusefield/networks/activations.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// For these one bit, whether the sum was above zero, tells the slope.
template <typename Activation>
constexpr bool has_two_slopes =
    is_same<Activation, ReLUActivation> || is_same<Activation, LeakyReLUActivation>;

template <typename Activation>
constexpr bool has_many_slopes =
    !has_two_slopes<Activation> && !is_same<Activation, NoneActivation>;

// `Order` is the highest derivative that it keeps.
template <typename T, typename Activation, int Order, bool HasBiases>
struct Activate {
  using Output = T;

  struct Args {
    const float* biases;  // as many as the tiles have columns
    void *slopes, *curvatures;
    Scale* curvature_scale;
    float curvature_factor;
  };

  template <int N, typename Fragment>
  struct Pass {
    using Own = OwnValues<T, N>;

    const Args& args;
    const Place place;
    const Gauge gauge;

    DEVICE Pass(const Args& args, Place place)
        : args(args), place(place), gauge(Order == 2 ? args.curvature_scale : nullptr) {}

    // Sums that start from their biases would make ptxas serialise Hopper's products.
    DEVICE void add_biases(float (&sums)[N]) const {
      constexpr int run = Fragment::run;
      const float* const biases = args.biases + place.first_column<Fragment>();
#pragma unroll
      for (int i = 0; i < N; i += run) {
        const Vector<float, run> adjacent = load_vector<run>(biases + Fragment::column(i));
#pragma unroll
        for (int j = 0; j < run; ++j) sums[i + j] += adjacent[j];
      }
    }

    DEVICE void apply(float (&sums)[N]) const {
      // Without the branch their loads move ahead of the product, and float32's registers spill.
      if (HasBiases && args.biases) add_biases(sums);
      if constexpr (Order && has_two_slopes<Activation>) keep_signs(sums);
      float largest = 0;
#pragma unroll
      for (int i = 0; i < Own::n_groups; ++i) {
        Vector<float, Own::group> slopes, curvatures;
#pragma unroll
        for (int j = 0; j < Own::group; ++j) {
          const Taylor y = Activation::at(sums[i * Own::group + j]);
          sums[i * Own::group + j] = y.value;
          slopes[j] = y.slope;
          curvatures[j] = args.curvature_factor * y.curvature;
          largest = fmaxf(largest, fabsf(curvatures[j]));
        }
        if constexpr (Order && has_many_slopes<Activation>) {
          Own(args.slopes, place)[i] = narrow<T>(slopes);
        }
        if constexpr (Order == 2) Own(args.curvatures, place)[i] = narrow<T>(curvatures);
      }
      if constexpr (Order == 2) gauge.report(place, 1 / args.curvature_factor, largest);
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

struct ChainRuleArgs {
  void* slopes;
  const Scale* from;
  Scale* to;
  float* column_sums;  // may be null
};

// Multiplies by the slopes: from a layer's deltas to those before, or its tangents to those after.
template <typename T, typename Activation, bool SumsColumns>
struct Differentiate {
  using Output = T;
  using Args = ChainRuleArgs;

  template <int N, typename Fragment>
  struct Pass {
    using Own = OwnValues<T, N>;

    const Args& args;
    const Place place;
    const Scale from;
    const Gauge gauge;
    Vector<u32, N / 32> signs;

    DEVICE Pass(const Args& args, Place place)
        : args(args), place(place), from(*args.from), gauge(args.to) {
      if constexpr (has_two_slopes<Activation>) {
        signs = *place.items<Vector<u32, N / 32>>(args.slopes, 1);
      }
    }

    DEVICE void apply(float (&sums)[N]) const {
      const int shift = shift_for(from.largest);
      const float factor = power_of_two(shift);
      float largest = 0;
#pragma unroll
      for (int i = 0; i < Own::n_groups; ++i) {
        const Vector<float, Own::group> slopes = slopes_of(i);
#pragma unroll
        for (int j = 0; j < Own::group; ++j) {
          float& delta = sums[i * Own::group + j];
          delta *= factor * slopes[j];
          largest = fmaxf(largest, fabsf(delta));
        }
      }
      gauge.report(place, from.unit * power_of_two(-shift), largest);
      if constexpr (SumsColumns) {
        if (args.column_sums) store_column_sums<Fragment>(args.column_sums, place, sums);
      }
    }

    DEVICE Vector<float, Own::group> slopes_of(int i) const {
      if constexpr (has_many_slopes<Activation>) {
        return widen(load_vector<Own::group>(Own(args.slopes, place)[i].values));
      } else {
        Vector<float, Own::group> slopes;
#pragma unroll
        for (int j = 0; j < Own::group; ++j) {
          const int bit = i * Own::group + j;
          const bool above = has_two_slopes<Activation> && signs[bit / 32] >> bit % 32 & 1;
          slopes[j] = above ? Activation::at(1).slope : Activation::at(-1).slope;
        }
        return slopes;
      }
    }
  };
};

// `Differentiate` for second derivatives through a curved activation. `terms` start as its
// curvatures. Two passes multiply them by their sums, and a third adds them to its results.
template <typename T, bool SumsColumns>
struct DifferentiateTwice {
  using Output = T;

  struct Args {
    ChainRuleArgs chain;
    void* terms;
    const Scale* terms_from;
    Scale* terms_to;  // null for the third pass
  };

  template <int N, typename Fragment>
  struct Pass {
    using Own = OwnValues<T, N>;

    const Args& args;
    const Place place;
    const Scale from, terms_from;
    const Gauge gauge, terms_gauge;

    DEVICE Pass(const Args& args, Place place)
        : args(args),
          place(place),
          from(*args.chain.from),
          terms_from(*args.terms_from),
          gauge(args.chain.to),
          terms_gauge(args.terms_to) {
      // Four neighbours' groups are adjacent, so they take turns.
#pragma unroll
      for (int i = 0; i < Own::n_groups; i += 4) {
        prefetch_to_l2(&Own(args.chain.slopes, place)[i + place.thread % 4]);
        prefetch_to_l2(&Own(args.terms, place)[i + place.thread % 4]);
      }
    }

    DEVICE void apply(float (&sums)[N]) const {
      if (args.terms_to) {
        multiply_terms(sums);
      } else {
        add_terms(sums);
      }
    }

    DEVICE void multiply_terms(float (&sums)[N]) const {
      // Terms come down to 1, so that their products have the range of the sums.
      const int shift = shift_for(from.largest), terms_shift = shift_for(terms_from.largest, 0);
      const float factor = power_of_two(shift), terms_factor = power_of_two(terms_shift);
      float largest = 0, largest_term = 0;
      for_each<true>(sums, [&](float& sum, float slope, float& term) {
        sum *= factor;
        term = terms_factor * term * sum;
        sum *= slope;
        largest = fmaxf(largest, fabsf(sum));
        largest_term = fmaxf(largest_term, fabsf(term));
      });
      const float unit = from.unit * power_of_two(-shift);
      gauge.report(place, unit, largest);
      terms_gauge.report(place, terms_from.unit * power_of_two(-terms_shift) * unit, largest_term);
    }

    DEVICE void add_terms(float (&sums)[N]) const {
      const int shift = common_shift(from, terms_from);
      const float factor = from.factor_to(shift), terms_factor = terms_from.factor_to(shift);
      float largest = 0;
      for_each<false>(sums, [&](float& sum, float slope, float& term) {
        sum = fmaf(factor * sum, slope, terms_factor * term);
        largest = fmaxf(largest, fabsf(sum));
      });
      gauge.report(place, power_of_two(-shift), largest);
      if constexpr (SumsColumns) {
        float* const column_sums = args.chain.column_sums;
        if (column_sums) store_column_sums<Fragment>(column_sums, place, sums);
      }
    }

    // Loads go in batches, because the compiler cannot move one ahead of a store.
    template <bool StoresTerms, typename Body>
    DEVICE void for_each(float (&sums)[N], Body body) const {
      constexpr int batch = 4;
      const Own all_slopes(args.chain.slopes, place), all_terms(args.terms, place);
#pragma unroll
      for (int first = 0; first < Own::n_groups; first += batch) {
        Vector<u32, 4> loaded[batch][2];
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          loaded[i][0] = load_vector<4>(reinterpret_cast<const u32*>(&all_slopes[first + i]));
          loaded[i][1] = load_vector<4>(reinterpret_cast<const u32*>(&all_terms[first + i]));
        }
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          Vector<T, Own::group> stored[2];
          memcpy(stored, loaded[i], sizeof(stored));
          Vector<float, Own::group> slopes = widen(stored[0]), terms = widen(stored[1]);
#pragma unroll
          for (int j = 0; j < Own::group; ++j) {
            body(sums[(first + i) * Own::group + j], slopes[j], terms[j]);
          }
          if constexpr (StoresTerms)
            store_in_one_piece(all_terms[first + i].values, narrow<T>(terms));
        }
      }
    }
  };
};

// For a quantised layer. Each column has one factor that makes its sum a true value, and one that
// takes its activation to the range of `T`.
template <typename T, typename Activation, bool HasBiases>
struct Requantize {
  using Output = T;

  struct Args {
    const float *factors, *biases;  // for as many columns as the tiles have
  };

  template <int N, typename Fragment>
  struct Pass {
    const float *const factors, *const biases;

    DEVICE Pass(const Args& args, Place place)
        : factors(args.factors + 2 * place.first_column<Fragment>()),
          biases(args.biases + place.first_column<Fragment>()) {}

    DEVICE void apply(float (&sums)[N]) const {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const Vector<float, 4> of_pair = load_vector<4>(factors + 2 * Fragment::column(i));
        Pair pair{of_pair[0] * sums[i], of_pair[2] * sums[i + 1]};
        if constexpr (HasBiases) {
          const Vector<float, 2> bias = load_vector<2>(biases + Fragment::column(i));
          pair = {pair.x + bias[0], pair.y + bias[1]};
        }
        sums[i] = of_pair[1] * Activation::at(pair.x).value;
        sums[i + 1] = of_pair[3] * Activation::at(pair.y).value;
      }
    }
  };
};

// From a product of scaled operands to true values.
struct Unscale {
  using Output = float;

  struct Args {
    const Scale *left, *right;  // the second may be null
  };

  template <int N, typename Fragment>
  struct Pass {
    const float unit;

    DEVICE Pass(const Args& args, Place)
        : unit(args.left->unit * (args.right ? args.right->unit : 1.f)) {}

    DEVICE void apply(float (&sums)[N]) const {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] *= unit;
    }
  };
};

}  // namespace fusefield
