// An encoding is a tree of types that gives any one column of a sample on demand, so that the same
// code serves a standalone kernel and a network's first layer. Grids are looked up beforehand, a
// level at a time; their leaves only read the result.
//
// A node has `width` and three functions, where `upstream(column)` is the loss's derivative:
//   value(sample, column)
//   input_gradient(sample, input, share, upstream), of which `Shares` threads each sum a part
//   feature_gradient(sample, feature, upstream), for one feature of one grid
// All three compute in the sample's `Real`.
#pragma once

#include "fusefield/dual.cuh"
#include "fusefield/encodings/inputs.cuh"

namespace fusefield {

// Feature planes hold two features each, side by side, for `stride` samples.
DEVICE int feature_offset(int feature, int stride) {
  return feature / 2 * stride * 2 + feature % 2;
}

// Stores one level's features of `N` consecutive samples, starting at a multiple of `N`.
template <int N, typename T, int F>
DEVICE void store_features(T* planes, int stride, int first_feature, int first_sample,
                           const Vector<float, F>* samples) {
  T* first = planes + 2 * first_sample;
  if constexpr (F == 1) {
#pragma unroll
    for (int s = 0; s < N; ++s) {
      first[feature_offset(first_feature, stride) + 2 * s] = from_float<T>(samples[s][0]);
    }
  } else {
#pragma unroll
    for (int f = 0; f < F; f += 2) {
      Vector<float, 2 * N> pairs;
#pragma unroll
      for (int k = 0; k < 2 * N; ++k) pairs[k] = samples[k / 2][f + k % 2];
      store_vector(first + (first_feature + f) * stride, narrow<T>(pairs));
    }
  }
}

// A pass leaves those pointers unset that it does not need.
struct Batch {
  DualArray<const float> x;
  const void* features;
  const float* slopes;  // of the features, in their layout, for one axis after the other
  float* tangents;      // see encode_tangent
  int* tangent_exponents;
  SampleCount n_samples;
  int stride;
};

template <typename T, typename Number>
struct Sample {
  using Real = Number;
  const float* x;
  const float* direction;
  const T* features;
  const float* slopes;
  const float* curvatures;  // see grid_curvature
  int stride;
  i64 axis_stride;

  DEVICE Real input(int i) const {
    if constexpr (is_dual<Real>) {
      return {x[i], direction[i]};
    } else {
      return x[i];
    }
  }

  DEVICE float slope(int feature, int axis) const {
    return (slopes + axis * axis_stride)[feature_offset(feature, stride)];
  }
};

// A column's number, and any number that equals it modulo 8. A network's thread has the same
// residue in all its columns, and saying so lets the compiler share work among them.
struct Column {
  int index, residue;
  bool is_strided;  // whether the thread also takes the columns 8, 16 and so on further

  DEVICE Column(int index) : Column(index, index, false) {}
  DEVICE Column(int index, int residue, bool is_strided = true)
      : index(index), residue(residue), is_strided(is_strided) {}
  DEVICE operator int() const { return index; }
  DEVICE Column shifted(int by) const { return {index + by, residue + by, is_strided}; }
};

// Leaves without grid features derive from this.
struct Featureless {
  template <typename S, typename Upstream>
  DEVICE static typename S::Real feature_gradient(const S&, int, Upstream) {
    return 0.f;
  }
};

template <int Width, int Value>
struct Padding : Featureless {
  static constexpr int width = Width;

  template <typename S>
  DEVICE static typename S::Real value(const S&, int) {
    return float(Value);
  }

  template <int Shares, typename S, typename Upstream>
  DEVICE static typename S::Real input_gradient(const S&, int, int, Upstream) {
    return 0.f;
  }
};

using Empty = Padding<0, 0>;

// `NLevels` levels have planes of curvatures, from `FirstPlane` on.
template <typename Inputs, int FirstFeature, int Width, int FirstPlane, int NLevels>
struct GridFeatures {
  static constexpr int width = Width;

  template <typename S>
  DEVICE static typename S::Real value(const S& sample, int column) {
    const int feature = FirstFeature + column;
    typename S::Real result = to_float(sample.features[feature_offset(feature, sample.stride)]);
    if constexpr (is_dual<typename S::Real>) {
#pragma unroll
      for (int d = 0; d < Inputs::count; ++d) {
        result.tangent += sample.slope(feature, d) * sample.direction[Inputs::at(d)];
      }
    }
    return result;
  }

  template <int Shares, typename S, typename Upstream>
  DEVICE static typename S::Real input_gradient(const S& sample, int input, int share,
                                                Upstream upstream) {
    typename S::Real sum = 0.f;
    const u32 axis = Inputs::axis_of(input);
    if (axis >= Inputs::count) return sum;
#pragma unroll 16
    for (int column = share; column < Width; column += Shares) {
      sum += upstream(column) * sample.slope(FirstFeature + column, axis);
    }
    if constexpr (is_dual<typename S::Real>) {
#pragma unroll 8
      for (int level = share; level < NLevels; level += Shares) {
        const i64 plane = FirstPlane + level * Inputs::count + axis;
        sum.tangent += sample.curvatures[plane * sample.stride];
      }
    }
    return sum;
  }

  template <typename S, typename Upstream>
  DEVICE static typename S::Real feature_gradient(const S&, int feature, Upstream upstream) {
    if (u32(feature - FirstFeature) >= Width) return 0.f;
    return upstream(feature - FirstFeature);
  }
};

// Two children and the rule that joins them. Longer lists nest.
template <typename Rule, typename Left, typename Right>
struct Join {
  static constexpr int width = Rule::side_by_side ? Left::width + Right::width : Left::width;

  template <typename S>
  DEVICE static typename S::Real value(const S& sample, Column column) {
    if constexpr (Rule::side_by_side) {
      if (Right::width == 0 || column < Left::width) return Left::value(sample, column);
      return Right::value(sample, column.shifted(-Left::width));
    } else {
      const auto left = Left::value(sample, column), right = Right::value(sample, column);
      return Rule::multiplies ? left * right : left + right;
    }
  }

  template <int Shares, typename S, typename Upstream>
  DEVICE static typename S::Real input_gradient(const S& sample, int input, int share,
                                                Upstream upstream) {
    return Left::template input_gradient<Shares>(sample, input, share,
                                                 pull_back<Right, 0>(sample, upstream)) +
           Right::template input_gradient<Shares>(sample, input, share,
                                                  pull_back<Left, right_start>(sample, upstream));
  }

  template <typename S, typename Upstream>
  DEVICE static typename S::Real feature_gradient(const S& sample, int feature, Upstream upstream) {
    return Left::feature_gradient(sample, feature, pull_back<Right, 0>(sample, upstream)) +
           Right::feature_gradient(sample, feature, pull_back<Left, right_start>(sample, upstream));
  }

 private:
  static constexpr int right_start = Rule::side_by_side ? Left::width : 0;

  // The upstream gradient as the child that starts at column `Start` sees it.
  template <typename Sibling, int Start, typename S, typename Upstream>
  DEVICE static auto pull_back(const S& sample, Upstream upstream) {
    return [=](int column) {
      if constexpr (Rule::multiplies) {
        return upstream(column) * Sibling::value(sample, column);
      } else {
        return upstream(Start + column);
      }
    };
  }
};

struct Concatenation {
  static constexpr bool side_by_side = true, multiplies = false;
};
struct Sum {
  static constexpr bool side_by_side = false, multiplies = false;
};
struct Product {
  static constexpr bool side_by_side = false, multiplies = true;
};

// The root. Its first `NVerbatim` columns, an even number, are the first grid features unchanged.
// Or its first `NCopied` columns are the inputs unchanged, if there is an even number of them.
template <typename Storage, typename Root, int NInputs, int NFeatures, int NVerbatim, int NCopied>
struct Encoding {
  using T = Storage;
  using Tree = Root;
  static constexpr int width = Root::width, n_inputs = NInputs, n_features = NFeatures;
  static constexpr int n_verbatim = NVerbatim;
  static constexpr bool reads_inputs = NVerbatim < width;

  template <typename Real = float>
  DEVICE static Sample<T, Real> sample(const Batch& batch, i64 i,
                                       const float* curvatures = nullptr) {
    return {row_of<NInputs>(batch.x.values, i),
            row_of<NInputs>(batch.x.tangents, i),
            static_cast<const T*>(batch.features) + 2 * i,
            row_of<2>(batch.slopes, i),
            curvatures + i,
            batch.stride,
            i64(batch.stride) * (NFeatures + NFeatures % 2)};
  }

  // Columns `column` (even) and `column + 1`, in 16 bits each.
  DEVICE static u32 packed_pair(const Sample<T, float>& sample, Column column) {
    if (NVerbatim == width || column < NVerbatim) {
      return *reinterpret_cast<const u32*>(sample.features + column * sample.stride);
    }
    if (column < NCopied) {
      const auto pair = load_vector<2>(sample.x + column);
      return pack<T>(pair[0], pair[1]);
    }
    return pack<T>(Root::value(sample, column), Root::value(sample, column.shifted(1)));
  }
};

// The loss's derivative by each column, as a caller of a standalone encoding supplies it.
template <typename T, int Width>
struct UpstreamRows {
  using Array = DualArray<const T>;

  template <typename Real>
  DEVICE static auto of(const Array& upstream, i64 i, int) {
    const Array row = {row_of<Width>(upstream.values, i),
                       upstream.tangents ? row_of<Width>(upstream.tangents, i) : nullptr};
    return [=](int column) { return row.template load<Real>(column); };
  }
};

// The same as a network leaves it: a float32 plane per column.
struct UpstreamPlanes {
  using Array = DualArray<const float>;

  template <typename Real>
  DEVICE static auto of(const Array& upstream, int i, int stride) {
    return [=](int column) { return upstream.load<Real>(column * stride + i); };
  }
};

}  // namespace fusefield
