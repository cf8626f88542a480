// The Python face of the CPU back end. It is part of module.cpp, since pybind11 is slow to compile.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "loops.h"
#include "model.h"
#include "names.h"
#include "rays.h"
#include "triangle_tree.h"

namespace fusefield::cpu {

inline float* floats(uintptr_t address) { return reinterpret_cast<float*>(address); }

inline Grid make_grid(std::vector<Axis> axes, std::vector<Level> levels, int n_features,
                      const std::string& interpolation, const std::string& hash,
                      bool aligns_corners, bool is_fixed_point, bool is_stochastic) {
  return {std::move(axes),
          std::move(levels),
          n_features,
          named<Interpolation>(interpolation, {{"Nearest", Interpolation::Nearest},
                                               {"Linear", Interpolation::Linear},
                                               {"Smoothstep", Interpolation::Smoothstep},
                                               {"Cubic", Interpolation::Cubic}}),
          named<Hash>(hash, {{"CoherentPrime", Hash::CoherentPrime},
                             {"Prime", Hash::Prime},
                             {"ReversedPrime", Hash::ReversedPrime},
                             {"BaseConvert", Hash::BaseConvert},
                             {"Rng", Hash::Rng}}),
          aligns_corners,
          is_fixed_point,
          is_stochastic};
}

using ClassSettings = std::tuple<bool, bool, float, float>;

inline AdamClass adam_class(const ClassSettings& settings) {
  const auto [is_optimized, skips_zero_gradients, l2_reg, rate_factor] = settings;
  return {is_optimized, skips_zero_gradients, l2_reg, rate_factor};
}

// Without tensors, which `with_tensors` adds to a copy.
inline AdamStep make_adam_step(std::array<float, 9> reals, ClassSettings matrix,
                               ClassSettings non_matrix, bool has_short_counters,
                               bool is_adabound) {
  const auto [beta1, log1, beta2, log2, epsilon, relative, absolute, max_gradient, max_param] =
      reals;
  AdamArgs args{};
  args.beta1 = {beta1, log1}, args.beta2 = {beta2, log2}, args.epsilon = epsilon;
  args.matrix = adam_class(matrix), args.non_matrix = adam_class(non_matrix);
  args.decay = {relative, absolute};
  args.max_gradient = max_gradient, args.max_param = max_param;
  return {args, has_short_counters ? tabulate_debiasing(args) : nullptr, is_adabound, 0};
}

inline AdamStep with_tensors(AdamStep step, std::array<uintptr_t, 6> addresses,
                             i64 n_matrix_params) {
  const auto [params, n_steps, rate, first_moments, second_moments, n_updates] = addresses;
  AdamArgs& args = step.args;
  args.params = floats(params), args.rate = floats(rate);
  args.n_steps = reinterpret_cast<i64*>(n_steps);
  args.first_moments = floats(first_moments), args.second_moments = floats(second_moments);
  args.n_updates = reinterpret_cast<void*>(n_updates);
  step.n_matrix_params = n_matrix_params;
  return step;
}

template <typename T>
T* array_at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline void bind_rays(pybind11::module_& module) {
  namespace py = pybind11;
  const py::call_guard<py::gil_scoped_release> without_gil;

  module.def(
      "cpu_recurrence",
      [](std::array<uintptr_t, 3> inputs, i64 n, bool backwards, std::array<uintptr_t, 2> outputs) {
        const auto [terms, factors, is_first] = inputs;
        recurrence(floats(terms), floats(factors), array_at<bool>(is_first), n, backwards,
                   floats(outputs[0]), floats(outputs[1]));
      },
      without_gil);

  py::class_<March>(module, "CpuMarch")
      .def(py::init([](std::array<uintptr_t, 6> inputs, std::array<int, 4> shape, double step_size,
                       double cone_angle, i64 n_rays, int n_threads) {
        const auto [origins, directions, binaries, boxes, starts, n_steps] = inputs;
        return March{floats(origins),
                     floats(directions),
                     array_at<bool>(binaries),
                     floats(boxes),
                     shape,
                     array_at<double>(starts),
                     step_size,
                     cone_angle,
                     array_at<i64>(n_steps),
                     n_rays,
                     n_threads};
      }))
      .def(
          "count",
          [](const March& march, i64 limit, std::array<uintptr_t, 2> outputs) {
            march.count(limit, array_at<i64>(outputs[0]), array_at<i64>(outputs[1]));
          },
          without_gil)
      .def(
          "write",
          [](const March& march, std::array<uintptr_t, 5> tensors) {
            const auto [counts, n_skipped, places, starts, ends] = tensors;
            march.write(array_at<i64>(counts), array_at<i64>(n_skipped), array_at<i64>(places),
                        floats(starts), floats(ends));
          },
          without_gil);
}

inline void bind_triangle_tree(pybind11::module_& module) {
  namespace py = pybind11;
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<TriangleTree>(module, "CpuTriangleTree")
      .def(py::init([](uintptr_t corners, int n) { return TriangleTree(floats(corners), n); }))
      .def_readonly_static("MAX_NEIGHBOURS", &TriangleTree::max_neighbours)
      .def(
          "nearest",
          [](const TriangleTree& tree, uintptr_t points, i64 n, int k, uintptr_t triangles,
             uintptr_t feet, int n_threads) {
            tree.nearest(floats(points), n, k, array_at<i64>(triangles), floats(feet), n_threads);
          },
          without_gil)
      .def(
          "windings",
          [](const TriangleTree& tree, uintptr_t points, i64 n, uintptr_t results, int n_threads) {
            tree.windings(floats(points), n, floats(results), n_threads);
          },
          without_gil)
      .def(
          "first_hits",
          [](const TriangleTree& tree, uintptr_t origins, uintptr_t directions, i64 n,
             uintptr_t triangles, int n_threads) {
            tree.first_hits(floats(origins), floats(directions), n, array_at<i64>(triangles),
                            n_threads);
          },
          without_gil);
}

inline void bind(pybind11::module_& module) {
  namespace py = pybind11;
  using Addresses = std::pair<uintptr_t, uintptr_t>;
  using Text = const std::string&;
  const py::call_guard<py::gil_scoped_release> without_gil;

  bind_rays(module);
  bind_triangle_tree(module);
  module.attr("CPU_BLOCK_SIZE") = block_size;
  module.def("borrow_from", borrow_from);
  module.def("use_avx2", [](bool wanted) { return uses_avx2 = wanted && has_avx2(); });

  py::class_<Encoding, Node>(module, "CpuEncoding")
      .def_static("constant", constant)
      .def_static("grid_features", grid_features)
      .def_static("concatenation", concatenation)
      .def_static("sum", sum)
      .def_static("product", product)
      .def_static("identity", identity)
      .def_static("frequency", frequency)
      .def_static("fourier", fourier)
      .def_static("triangle_wave", triangle_wave)
      .def_static("one_blob", one_blob)
      .def_static("spherical_harmonics", spherical_harmonics);

  py::class_<Axis>(module, "CpuAxis").def(py::init<int, float, float>());
  py::class_<Level>(module, "CpuLevel")
      .def(py::init<std::vector<float>, std::vector<u32>, u32, bool, i64, int, float>());
  py::class_<Grid>(module, "CpuGrid").def(py::init(&make_grid));
  py::class_<Block>(module, "CpuBlock").def(py::init<i64, int, bool>());
  py::class_<Layer>(module, "CpuLayer")
      .def(py::init([](int n_outputs, int row_length, std::vector<Block> blocks, i64 first_bias,
                       Text activation, float gain) {
        return Layer{n_outputs, row_length, std::move(blocks), first_bias, {activation, gain}};
      }));

  py::class_<Batch>(module, "CpuBatch")
      .def(py::init([](uintptr_t x, i64 n, uintptr_t params, int n_threads, u32 seed, i64 first) {
        return Batch{floats(x), n, floats(params), n_threads, seed, first};
      }));
  py::class_<Targets>(module, "CpuTargets")
      .def(py::init([](Text loss, uintptr_t values, uintptr_t pdf, i64 n_batch_samples) {
        return Targets{loss_named(loss), floats(values), floats(pdf), n_batch_samples};
      }));

  py::class_<AdamStep>(module, "CpuAdamStep")
      .def(py::init(&make_adam_step))
      .def("with_tensors", with_tensors)
      .def(
          "run",
          [](const AdamStep& step, i64 n_params, uintptr_t gradient, int n_threads) {
            step.update_leading(n_params, floats(gradient), n_threads);
            step.count_step();
          },
          without_gil);

  py::class_<Model>(module, "CpuModel")
      .def(py::init([](int n_inputs, int n_outputs, int n_planes, Node encoding,
                       std::vector<Grid> grids, std::vector<Layer> layers, i64 n_network_params) {
        Model model{n_inputs, n_outputs, n_planes, std::move(encoding), std::move(grids), {}};
        if (!layers.empty()) model.network = Network{std::move(layers), n_network_params};
        return model;
      }))
      .def_property_readonly(
          "n_activations",
          [](const Model& model) { return model.network ? model.network->n_activations() : 0; })
      .def(
          "forward",
          [](const Model& model, const Batch& batch, Addresses kept, uintptr_t outputs) {
            model.forward(batch, {floats(kept.first), floats(kept.second)}, floats(outputs));
          },
          without_gil)
      .def(
          "backward",
          [](const Model& model, const Batch& batch, Addresses kept, uintptr_t upstream,
             uintptr_t dL_dx, uintptr_t dL_dparams) {
            model.backward(batch, {floats(kept.first), floats(kept.second)}, floats(upstream),
                           floats(dL_dx), floats(dL_dparams));
          },
          without_gil)
      .def(
          "find_gradient",
          [](const Model& model, const Batch& batch, const Targets& targets, uintptr_t dL_dparams) {
            return model.find_gradient(batch, targets, floats(dL_dparams));
          },
          without_gil)
      .def("train", &Model::train, without_gil);
}

}  // namespace fusefield::cpu
