// The Python face of the extension. bindings/fusefield/_native.pyi gives its types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/bindings.h"
#include "pcg32.h"
#include "plan.h"
#include "system.h"

namespace py = pybind11;

namespace fusefield {
namespace {

void run_plan(const Plan& plan, uintptr_t stream, const py::tuple& given) {
  if (given.size() < plan.n_values()) {
    throw py::type_error("the plan takes " + std::to_string(plan.n_values()) + " values, but got " +
                         std::to_string(given.size()));
  }
  uint64_t values[max_values];
  for (size_t i = 0; i < plan.n_values(); ++i) {
    values[i] = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(given.ptr(), i));
    if (values[i] == ~uint64_t(0) && PyErr_Occurred()) throw py::error_already_set();
  }
  const py::gil_scoped_release release;  // a launch blocks while the GPU's queue is full
  plan.run(reinterpret_cast<Handle>(stream), values);
}

std::shared_ptr<Kernel> load_kernel(std::shared_ptr<Gpu> gpu, const std::string& cubin,
                                    const std::string& name) {
  const py::gil_scoped_release release;  // loading may wait for running kernels
  return std::make_shared<Kernel>(std::move(gpu), cubin, name);
}

int compute_capability(const Gpu& gpu) {
  return 10 * gpu.attribute(compute_capability_major) + gpu.attribute(compute_capability_minor);
}

void translate_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const KernelError& error) {
    py::set_error(py::module_::import("fusefield.errors").attr("KernelError"), error.what());
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(translate_error);

  // Programs may change the environment at any time, and os.environ is slow to say "not set".
  module.def("getenv", os::environment_variable);

  module.def("draw_uniform",
             [](uintptr_t address, size_t count, uint64_t seed, uint64_t first, uint64_t stride) {
               const py::gil_scoped_release release;
               draw_uniform(reinterpret_cast<float*>(address), count, seed, first, stride);
             });

  py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu")
      .def(py::init<const std::string&, int>())
      .def_property_readonly("compute_capability", compute_capability)
      .def_property_readonly("n_multiprocessors",
                             [](const Gpu& gpu) { return gpu.attribute(multiprocessor_count); })
      .def_property_readonly("cache_bytes",
                             [](const Gpu& gpu) { return gpu.attribute(l2_cache_size); })
      .def_property_readonly("shared_bytes", [](const Gpu& gpu) {
        return gpu.attribute(max_shared_memory_per_block_optin);
      });

  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel").def(py::init(&load_kernel));

  py::class_<Launch>(module, "Launch")
      .def(py::init<std::shared_ptr<Kernel>, decltype(Launch::blocks), unsigned, unsigned,
                    std::string, decltype(Launch::slots), bool, size_t>());

  py::class_<Plan>(module, "Plan")
      .def(py::init<std::shared_ptr<Gpu>, std::vector<Launch>>())
      .def("run", run_plan);

  cpu::bind(module);
}

}  // namespace fusefield
