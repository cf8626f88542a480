#include "grids.h"

#include <algorithm>

#include "borrowed.h"
#include "loops.h"

namespace fusefield::cpu {
namespace {

// Beyond this many, float32 sums lose too much if all samples fall in one cell.
constexpr i64 max_samples_for_float_sums = 1 << 14;

// Bounds a thread's scratch. Each slice of a larger table goes through all samples.
constexpr i64 max_slice_bytes = 1 << 25;

constexpr i64 max_prefetched_params = 1 << 17;

// Calls body(Constant<n_features>).
template <typename Body>
void with_known_features(int n_features, Body body) {
  static_for<6>([&](auto log2) {
    if (1 << log2.value == n_features) body(Constant<1 << decltype(log2)::value>{});
  });
}

int count_axes(const std::vector<Grid>& grids) {
  int count = 0;
  for (const Grid& grid : grids) count += grid.axes.size();
  return count;
}

// A loop that does nothing else keeps many cache misses under way.
template <int F>
void fetch(const float* table, const u32* entries, int n, float* values) {
#pragma GCC unroll 4
  for (int i = 0; i < n; ++i) {
    std::memcpy(values + i * F, table + i64(entries[i]) * F, F * sizeof(float));
  }
}

// One load and one store, which a later addition to the same entry can be forwarded from.
template <int F, typename Sum>
void add_to_entry(Sum* entry, const Sum* terms) {
  typedef Sum Packed __attribute__((vector_size(F * sizeof(Sum))));
  Packed sum, added;
  std::memcpy(&sum, entry, sizeof sum);
  std::memcpy(&added, terms, sizeof added);
  sum += added;
  std::memcpy(entry, &sum, sizeof sum);
}

void hand_over(const GradientSink& sink, i64 first, i64 count, const float* sums) {
  sink(first, count, sums);
}

void hand_over(const GradientSink& sink, i64 first, i64 count, const double* sums) {
  constexpr i64 piece = 2048;
  float rounded[piece];
  for (i64 done = 0; done < count; done += piece) {
    const i64 n = lesser(piece, count - done);
    for_each_lane(n, [=, to = &rounded[0]](i64 i) { to[i] = float(sums[done + i]); });
    sink(first + done, n, rounded);
  }
}

}  // namespace

GridPasses::GridPasses(const std::vector<Grid>& grids, int n_inputs, int n_planes,
                       const Batch& batch)
    : batch_(batch),
      n_inputs_(n_inputs),
      n_planes_(n_planes),
      n_axes_(count_axes(grids)),
      n_blocks_(ceil_div<i64>(batch.n_samples, block_size)),
      positions_(n_blocks_ * n_axes_ * block_size) {
  int first_axis = n_axes_;
  for (auto grid = grids.rbegin(); grid != grids.rend(); ++grid) {
    first_axis -= grid->axes.size();
    for (auto level = grid->levels.rbegin(); level != grid->levels.rend(); ++level) {
      lookups_.push_back({*grid, *level, first_axis});
    }
  }
  for (i64 block = 0; block < n_blocks_; ++block) {
    const float* x = batch.x + block * block_size * n_inputs;
    float* plane = positions_.get() + block * n_axes_ * block_size;
    const int n = samples_in(block);
    for (const Grid& grid : grids) {
      for (const auto [input, low, factor] : grid.axes) {
        // Fixed-point positions are bit patterns, which any arithmetic might change.
        const bool is_mapped = low != 0 || factor != 1;
        for (int i = 0; i < n; ++i) plane[i] = x[i * n_inputs + input];
        for (int i = 0; is_mapped && i < n; ++i) plane[i] = (plane[i] - low) * factor;
        plane += block_size;
      }
    }
  }
}

int GridPasses::samples_in(i64 block) const {
  return lesser<i64>(block_size, batch_.n_samples - block * block_size);
}

Cells GridPasses::cells(const Lookup& lookup, i64 block) const {
  const float* positions = positions_.get() + (block * n_axes_ + lookup.first_axis) * block_size;
  return Cells(lookup.grid, lookup.level, positions, samples_in(block));
}

i64 GridPasses::feature_offset(const Lookup& lookup, i64 block) const {
  return (block * n_planes_ + lookup.level.first_feature) * block_size;
}

template <int F>
void GridPasses::gather_block(const Lookup& lookup, i64 block, float* features) const {
  features += feature_offset(lookup, block);
  std::fill_n(features, F * block_size, 0.f);
  if (!lookup.level.is_active()) return;
  Cells found = cells(lookup, block);
  const int n = samples_in(block);
  alignas(64) float values[block_size * F];
  for (int corner = 0; corner < found.n_corners(); ++corner) {
    fetch<F>(batch_.params + lookup.level.first_param, found.entries(corner), n, values);
    for_each_lane(n, [features, values = &values[0], weights = found.weights(corner)](int i) {
      const float weight = weights[i];
      for (int f = 0; f < F; ++f) features[f * block_size + i] += weight * values[i * F + f];
    });
  }
}

// A small table of which most will be needed comes faster in order than by random misses.
void GridPasses::prefetch_table(const Lookup& lookup, i64 n_samples) const {
  const i64 size = i64(lookup.level.n_entries) * lookup.grid.n_features, line = 16;
  if (!lookup.level.is_active() || size > max_prefetched_params || size / line > n_samples) return;
  const float* table = batch_.params + lookup.level.first_param;
  for (i64 i = 0; i < size; i += line) __builtin_prefetch(table + i, 0, 2);
}

void GridPasses::gather(float* features) const {
  if (lookups_.empty()) return;
  const i64 n_lookups = lookups_.size();
  const i64 n_spans = lesser(n_blocks_, ceil_div<i64>(4 * batch_.n_threads, n_lookups));
  for_each_task(batch_.n_threads, n_lookups * n_spans, [&](i64 task) {
    const Lookup& lookup = lookups_[task / n_spans];
    const i64 span = task % n_spans, end = n_blocks_ * (span + 1) / n_spans;
    prefetch_table(lookup, batch_.n_samples / n_spans);
    with_known_features(lookup.grid.n_features, [&](auto f) {
      for (i64 block = n_blocks_ * span / n_spans; block < end; ++block) {
        gather_block<f.value>(lookup, block, features);
      }
    });
  });
}

template <int F, typename Sum>
void GridPasses::scatter_block(const Slice& slice, i64 block, const float* dL_dfeatures,
                               Sum* sums) const {
  const float* upstream = dL_dfeatures + feature_offset(slice.lookup, block);
  Cells found = cells(slice.lookup, block);
  if (slice.lookup.grid.is_stochastic) {
    found.draw_corners(batch_.seed, batch_.first_sample + block * block_size);
  }
  const int n = samples_in(block);
  alignas(64) Sum terms[block_size * F];
  for (int corner = 0; corner < found.n_corners(); ++corner) {
    u32* entries = found.entries(corner);
    for_each_lane(n, [=, terms = &terms[0], weights = found.weights(corner),
                      first = slice.first_entry, spare = slice.n_entries](int i) {
      const float weight = weights[i];
      for (int f = 0; f < F; ++f) terms[i * F + f] = weight * upstream[f * block_size + i];
      entries[i] = lesser(entries[i] - first, spare);  // other slices' terms go to a spare entry
    });
#pragma GCC unroll 4
    for (int i = 0; i < n; ++i) add_to_entry<F>(sums + i64(entries[i]) * F, terms + i * F);
  }
}

template <typename Sum>
void GridPasses::scatter_into(const float* dL_dfeatures, const GradientSink& sink) const {
  std::vector<Slice> slices;
  i64 n_sums = 0;
  for (const Lookup& lookup : lookups_) {
    const i64 n_entries = lookup.level.n_entries, n_features = lookup.grid.n_features;
    const i64 size = lesser<i64>(n_entries, max_slice_bytes / sizeof(Sum) / n_features);
    for (i64 first = 0; first < n_entries; first += size) {
      slices.push_back({lookup, u32(first), u32(lesser(size, n_entries - first))});
    }
    n_sums = greater(n_sums, (size + 1) * n_features);
  }
  in_parallel(batch_.n_threads, slices.size(), [&](Tasks& tasks) {
    const Buffer<Sum> sums(n_sums);
    for (i64 task; tasks.take(task);) {
      const Slice& slice = slices[task];
      const Level& level = slice.lookup.level;
      const i64 n_features = slice.lookup.grid.n_features, count = slice.n_entries * n_features;
      std::fill_n(sums.get(), count + n_features, Sum(0));
      with_known_features(n_features, [&](auto f) {
        for (i64 block = 0; level.is_active() && block < n_blocks_; ++block) {
          scatter_block<f.value>(slice, block, dL_dfeatures, sums.get());
        }
      });
      hand_over(sink, level.first_param + slice.first_entry * n_features, count, sums.get());
    }
  });
}

void GridPasses::scatter(const float* dL_dfeatures, const GradientSink& sink) const {
  if (batch_.n_samples <= max_samples_for_float_sums) {
    scatter_into<float>(dL_dfeatures, sink);
  } else {
    scatter_into<double>(dL_dfeatures, sink);
  }
}

template <int F>
void GridPasses::add_input_gradient(const Lookup& lookup, i64 block, const float* dL_dfeatures,
                                    float* dL_dx) const {
  const float* upstream = dL_dfeatures + feature_offset(lookup, block);
  const std::vector<Axis>& axes = lookup.grid.axes;
  Cells found = cells(lookup, block);
  const int n = samples_in(block), n_dims = axes.size();
  alignas(64) float values[block_size * F], dots[2][block_size], sums[max_grid_dims][block_size];
  for (int d = 0; d < n_dims; ++d) std::fill_n(sums[d], n, 0.f);
  for (int corner = 0; corner < found.n_corners(); ++corner) {
    fetch<F>(batch_.params + lookup.level.first_param, found.entries(corner), n, values);
    for_each_lane(n, [upstream, values = &values[0], dots = dots[corner > 0]](int i) {
      float dot = 0;
      for (int f = 0; f < F; ++f) dot += upstream[f * block_size + i] * values[i * F + f];
      dots[i] = dot;
    });
    // The slopes add up to zero, so differences from the first corner serve, and cancel less.
    for (int d = 0; corner > 0 && d < n_dims; ++d) {
      for_each_lane(n, [sums = sums[d], dots = &dots[0], slopes = found.slopes(corner, d)](int i) {
        sums[i] += slopes[i] * (dots[1][i] - dots[0][i]);
      });
    }
  }
  for (int d = 0; d < n_dims; ++d) {
    float* column = dL_dx + block * block_size * n_inputs_ + axes[d].input;
    for (int i = 0; i < n; ++i) column[i * n_inputs_] += axes[d].factor * sums[d][i];
  }
}

void GridPasses::add_input_gradient(const float* dL_dfeatures, float* dL_dx) const {
  if (lookups_.empty()) return;
  const i64 n_spans = lesser<i64>(n_blocks_, 2 * batch_.n_threads);
  for_each_task(batch_.n_threads, n_spans, [&](i64 span) {
    const i64 end = n_blocks_ * (span + 1) / n_spans;
    for (const Lookup& lookup : lookups_) {
      if (!lookup.level.is_active() || lookup.grid.interpolation == Interpolation::Nearest)
        continue;
      with_known_features(lookup.grid.n_features, [&](auto f) {
        for (i64 block = n_blocks_ * span / n_spans; block < end; ++block) {
          add_input_gradient<f.value>(lookup, block, dL_dfeatures, dL_dx);
        }
      });
    }
  });
}

}  // namespace fusefield::cpu
