// A quantised model's `Grid`, for the kernels that look tables up.
#pragma once

#include "fusefield/grids/grid.cuh"
#include "fusefield/ptx/memory.cuh"
#include "fusefield/quantized/codes.cuh"

namespace fusefield {

// Its tables are 8-bit codes.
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
  };

  DEVICE static Table table_of(const Tables& tables, const Level& level) {
    return {tables.codes + level.first_param, __ldg(tables.scales + u32(level.first_feature) / F)};
  }

  DEVICE static Vector<float, F> load_entry(const Tables& tables, const Level& level, u32 entry) {
    constexpr int n = lesser(F, alignment);
    const Table table = table_of(tables, level);
    const signed char* first = reinterpret_cast<const signed char (*)[F]>(table.codes)[entry];
    Vector<float, F> features;
#pragma unroll
    for (int f = 0; f < F; f += n) {
      const auto part = decode_times<Codes>(load_vector<n>(first + f), table.scale);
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
          store_vector(copy + alignment * i, narrow<T>(decode_times<Codes>(codes, table.scale)));
        });
  }
};

// Its tables are what ExpandTables makes of those in float16.
template <typename Plain>
struct ExpandedGrid : Plain {
  using Tables = const half*;

  // It copies whole 16 bytes, and the caller waits for them.
  DEVICE static void stage(half* copy, const half* table, int n) {
    for (int i = 8 * threadIdx.x; i < n; i += 8 * blockDim.x) {
      start_copy_of_16_bytes(copy + i, table + i);
    }
    commit_copies();
  }
};

}  // namespace fusefield
