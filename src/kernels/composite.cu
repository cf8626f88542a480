// Volume rendering and its gradient; reference/samples.py has the formulas. A warp takes one ray.
#include "fusefield/rays/samples.cuh"

namespace fusefield {

template <int Channels>
struct Shaded {
  static constexpr int opacity = Channels, depth = Channels + 1, distortion = Channels + 2;
  static constexpr int n_results = Channels + 3;

  Segments samples;
  const float *values, *s_starts, *s_ends;

  struct Sample {
    float thickness, alpha, middle;
    float place, length;  // for the distortion. Counting from the ray's start saves digits
    Vector<float, Channels> values;
  };

  // All zeros beyond the ray's end.
  DEVICE Sample at(i64 i, Range rows) const {
    if (i >= rows.end) return {};
    const float thickness = samples.thickness(i);
    return {thickness,
            -expm1f(-thickness),
            (samples.t_starts[i] + samples.t_ends[i]) / 2,
            (s_starts[i] + s_ends[i]) / 2 - s_starts[rows.begin],
            s_ends[i] - s_starts[i],
            row(i)};
  }

 private:
  DEVICE Vector<float, Channels> row(i64 i) const {
    Vector<float, Channels> found;
#pragma unroll
    for (int c = 0; c < Channels; ++c) found[c] = values[i * Channels + c];
    return found;
  }
};

template <int Channels>
struct Composite {
  static constexpr int min_blocks = 1;
  using Rays = Shaded<Channels>;

  struct Args {
    Rays rays;
    float *results, *lights;
  };

  DEVICE static void run(const Args& args) {
    const i64 ray = global_warp_index();
    if (ray >= args.rays.samples.n_rays) return;
    const Range rows = args.rays.samples.of(ray);
    float sums[Rays::n_results] = {}, thickness = 0.f, weights = 0.f, moments = 0.f;
    for (i64 i = rows.begin + lane_index(); i - lane_index() < rows.end; i += 32) {
      const auto sample = args.rays.at(i, rows);
      const float light = expf(-running_sum(thickness, sample.thickness));
      const float weight = light * sample.alpha;
      if (i < rows.end) args.lights[i] = light;
      const float to_earlier =
          sample.place * running_sum(weights, weight) - running_sum(moments, weight * sample.place);
#pragma unroll
      for (int c = 0; c < Channels; ++c) sums[c] += weight * sample.values[c];
      sums[Rays::opacity] += weight;
      sums[Rays::depth] += weight * sample.middle;
      sums[Rays::distortion] += weight * (2 * to_earlier + weight * sample.length / 3);
    }
#pragma unroll
    for (int c = 0; c < Rays::n_results; ++c) {
      const float sum = rows.end > rows.begin ? warp_sum(sums[c]) : 0.f;
      if (lane_index() == c % 32) args.results[ray * Rays::n_results + c] = sum;
    }
  }
};

// A row of `gradients` has those of the values, and then that of the density.
template <int Channels>
struct CompositeGradients {
  static constexpr int min_blocks = 1;
  using Rays = Shaded<Channels>;

  struct Args {
    Rays rays;
    const float *upstream, *lights;
    float* gradients;
  };

  DEVICE static void run(const Args& args) {
    const Segments& samples = args.rays.samples;
    const i64 ray = global_warp_index();
    const auto store = [&](i64 i, const Vector<float, Channels + 1>& row) {
      store_vector(args.gradients + i * (Channels + 1), row);
    };
    if (ray >= samples.n_rays) {
      return for_each_unused_row(samples.n_rays, samples.of(samples.n_rays - 1).end, samples.n_rows,
                                 [&](i64 i) { store(i, {}); });
    }
    const Range rows = samples.of(ray);
    if (rows.begin == rows.end) return;
    const float* upstream = args.upstream + ray * Rays::n_results;
    const auto light_at = [&](i64 i) { return i < rows.end ? args.lights[i] : 0.f; };

    float all_weights = 0.f, all_moments = 0.f;
    for (i64 i = rows.begin + lane_index(); i < rows.end; i += 32) {
      const auto sample = args.rays.at(i, rows);
      const float weight = light_at(i) * sample.alpha;
      all_weights += weight, all_moments += weight * sample.place;
    }
    all_weights = warp_sum(all_weights), all_moments = warp_sum(all_moments);

    // From the far end: a total less the part before would drown the gradients of dim samples.
    float weights = 0.f, moments = 0.f, hidden = 0.f;
    const i64 last_run = rows.begin + (rows.end - rows.begin - 1) / 32 * 32;
    for (i64 i = last_run + lane_index(); i >= rows.begin; i -= 32) {
      const auto sample = args.rays.at(i, rows);
      const float light = light_at(i), weight = light * sample.alpha;
      const float to_all = sample.place * (all_weights - 2 * running_sum<true>(weights, weight)) +
                           2 * running_sum<true>(moments, weight * sample.place) - all_moments;
      float of_weight = upstream[Rays::opacity] + upstream[Rays::depth] * sample.middle +
                        upstream[Rays::distortion] * 2 * (to_all + weight * sample.length / 3);
      Vector<float, Channels + 1> row;
#pragma unroll
      for (int c = 0; c < Channels; ++c) {
        of_weight += upstream[c] * sample.values[c];
        row[c] = upstream[c] * weight;
      }
      const float of_thickness = of_weight * light * expf(-sample.thickness) -
                                 running_sum<true>(hidden, of_weight * weight);
      if (i >= rows.end) continue;
      const bool is_capped = samples.sigmas[i] > samples.max_density;
      row[Channels] = is_capped ? 0.f : of_thickness * (samples.t_ends[i] - samples.t_starts[i]);
      store(i, row);
    }
  }
};

}  // namespace fusefield
