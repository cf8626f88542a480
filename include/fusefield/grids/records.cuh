// What grid_bin leaves for grid_accumulate: gradient contributions sorted by region of the table.
//
// Each block of grid_bin is a *source*. It sorts its records by *bin*, a run of 2^bin_bits entries.
// A block of grid_accumulate owns a *slice* of 2^slice_bits entries, which is a bin or part of one.
#pragma once

#include "fusefield/grids/grid.cuh"

namespace fusefield {

// The sum of the values of this lane and all below it.
DEVICE u32 inclusive_sum(u32 value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u32 lower = __shfl_up_sync(all_lanes, value, step);
    if (lane_index() >= step) value += lower;
  }
  return value;
}

template <typename Level>
struct BinnedLevel {
  Level level;
  int bin_bits;
  int slice_bits;
};

// Where consecutive samples share cells, as along rays, a source *merges* up to 2^merged_bits of
// them. Its records then have values for each of their two entries.
constexpr int merged_bits = 2;

struct alignas(4) SourceInfo {
  short exponent;  // of its largest upstream gradient
  short is_merged;
};

struct RecordStore {
  u32* records;       // [level][source][2 * pairs per source]
  u16* starts;        // [level][bin, and one more][source]: where the bin begins in the source
  SourceInfo* infos;  // [level][source]
  int max_sources;
  int max_starts;

  DEVICE u16* starts_of(int level, int bin) const {
    return starts + (i64(level) * max_starts + bin) * max_sources;
  }
  DEVICE SourceInfo* infos_of(int level) const { return infos + level * max_sources; }
};

// The contribution to two neighbours along axis 0. Their entries nearly always differ in a run of
// low bits only, so one record serves both; where they do not, each gets a record of its own.
//
// From the lowest bit up, the header holds the first entry's place in its bin, the length of that
// run in 4 bits, and the second entry's share of the values in what is left. With derivatives
// the two are not in proportion, so each entry has values of its own.
template <typename T, int F, typename Real, bool Merged = false>
struct Record {
  static constexpr bool has_share = !has_derivatives<Real> && !Merged;
  static constexpr int n_values = has_share ? F : 2 * F;
  static constexpr int sample_bits = Merged ? merged_bits : 0;
  static constexpr int n_words = 1 + ceil_div<int>(n_values * sizeof(T), 4);
  Vector<u32, n_words> words;

  // What values are multiplied by: the largest lands just within float16.
  DEVICE static int scale_exponent(int largest_exponent) {
    return is_same<T, float> ? 0 : 14 - sample_bits - largest_exponent;
  }

  DEVICE static bool can_pair(u32 first, u32 second, int slice_bits) {
    const u32 difference = first ^ second;
    return (difference >> slice_bits | (difference & (difference + 1))) == 0;
  }

  DEVICE static u32 run_length(u32 first, u32 second) { return __popc(first ^ second); }

  DEVICE static Record make(u32 first, u32 run_length, float share,
                            const Vector<float, n_values>& values, int bin_bits) {
    const int share_bits = 28 - bin_bits;
    const u32 steps = __float2uint_rn(share * float((1 << share_bits) - 1));
    Record record = {};
    record.words[0] = (steps << 4 | run_length) << bin_bits | (first & ((1 << bin_bits) - 1));
    const Vector<T, n_values> stored = narrow<T>(values);
    memcpy(&record.words[1], &stored, sizeof(stored));
    return record;
  }

  DEVICE u32 first(int bin_bits) const { return words[0] & ((1 << bin_bits) - 1); }

  DEVICE u32 difference(int bin_bits) const { return (1 << (words[0] >> bin_bits & 15)) - 1; }

  DEVICE static float share_step(int bin_bits) { return 1.f / ((1 << (28 - bin_bits)) - 1); }

  DEVICE float share_steps(int bin_bits) const { return float(words[0] >> (bin_bits + 4)); }

  DEVICE Vector<float, n_values> values() const {
    Vector<T, n_values> stored;
    memcpy(&stored, &words[1], sizeof(stored));
    return widen(stored);
  }
};

}  // namespace fusefield
