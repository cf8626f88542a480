// A `Grid` whose tables are 8-bit codes, for the kernels that gather.
#pragma once

#include "fusefield/grids/grid.cuh"
#include "fusefield/quantized/codes.cuh"

namespace fusefield {

template <typename Codes, typename Plain>
struct QuantizedGrid : Plain {
  static constexpr int F = Plain::n_features, alignment = Plain::alignment;

  struct Tables {
    const signed char* codes;
    const float* scales;  // a level's is at its first feature divided by F
  };

  struct Table {
    const signed char* codes;
    float scale;

    template <int N>
    DEVICE Vector<float, N> decode(const Vector<signed char, N>& loaded) const {
      Vector<float, N> values;
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] = scale * Codes::decode(loaded[k]);
      return values;
    }
  };

  DEVICE static Table table_of(const Tables& tables, const Level& level) {
    return {tables.codes + level.first_param, __ldg(tables.scales + u32(level.first_feature) / F)};
  }

  DEVICE static Vector<float, F> load_entry(const Tables& tables, const Level& level, u32 entry) {
    constexpr int n = lesser(F, alignment);
    const Table table = table_of(tables, level);
    Vector<float, F> features;
#pragma unroll
    for (int f = 0; f < F; f += n) {
      const auto part = table.decode(load_vector<n>(table.codes + u64(entry) * F + f));
#pragma unroll
      for (int k = 0; k < n; ++k) features[f + k] = part[k];
    }
    return features;
  }

  template <typename T>
  DEVICE static void stage(T* copy, const Table& table, int n) {
    for_each_loaded<8>(
        threadIdx.x, n / alignment, blockDim.x,
        [&](int i) { return load_vector<alignment>(table.codes + alignment * i); },
        [&](int i, const auto& codes) {
          store_vector(copy + alignment * i, narrow<T>(table.decode(codes)));
        });
  }
};

}  // namespace fusefield
