"""Models inside kernels that users write."""

from dataclasses import dataclass

import pytest
import torch

import fusefield
from comparing import assert_close, grid, mlp, random
from encoding_cases import ENCODINGS, SPLINES, inputs
from fusefield.cuda.launch import Launch, Slot
from fusefield.reference.model import evaluate

MODELS = {
    "field": (3, grid(include_input=True), mlp(32, 2, "Softplus", bias=True, softplus_beta=100)),
    "odd": (*ENCODINGS["nested_product"], mlp(7, 2, "Tanh", "Sigmoid", skip_connections=[0, 2])),
    "wide": (*ENCODINGS["oneblob_64"], mlp(200, 2, skip_connections=[1])),
    "linear": (*ENCODINGS["misaligned_tables"], mlp(16, 0)),
    "encoding": (*ENCODINGS["chosen_dims"], None),
}
EVALUATE = """
__global__ void evaluate_all(const float* params, const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) field(params, x + i * N_INPUTS, y + i * N_OUTPUTS);
}
"""
EMULATED = """
namespace fusefield {
struct Kernel { struct Args { const float *params, *x; float* y; i64 n; }; };
}
void entry(const fusefield::Kernel::Args& a) { evaluate_all(a.params, a.x, a.y, a.n); }
"""
EVERY_TYPE = """
extern "C" __global__ void fill(double* out, const int* __restrict__ table, const void* absent,
                                bool flag, char small, float real, long long large,
                                double precise, unsigned count) {
  if (threadIdx.x >= count) return;
  const double values[] = {double(table[1]), double(!absent), double(flag), double(small), real,
                           double(large), precise};
  out[threadIdx.x] = values[threadIdx.x];
}
"""
MODELS |= {name: (*SPLINES[name], None) for name in ("cubic_aligned", "planes_beside_a_grid")}
MODELS["fourier"] = (*ENCODINGS["fourier"], mlp(16, 1, "GELU"))


@dataclass(frozen=True)
class SourceLaunch(Launch):
    source = property(lambda self: self.kernel)


def run_in_a_kernel(gpu, model, x):
    sizes = f"constexpr int N_INPUTS = {x.shape[1]}, N_OUTPUTS = {model.n_output_dims};"
    source = model.device_function("field") + sizes + EVALUATE
    y = x.new_empty(len(x), model.n_output_dims)
    if gpu.emulated:
        launch = SourceLaunch("entry", source + EMULATED, (2, 1), 96, tuple(map(Slot, range(4))))
        addresses = (tensor.data_ptr() for tensor in (model.params, x, y))
        gpu.runtime.run(gpu.runtime.plan([launch]), *addresses, len(x))
    else:
        fusefield.compile_kernel(source, "evaluate_all")(len(x), model.params, x, y, len(x))
    return y


@pytest.mark.parametrize("name", MODELS)
def test_a_device_function_computes_the_model(any_gpu, name):
    n_inputs, encoding, network = MODELS[name]
    if network:
        model = fusefield.NetworkWithInputEncoding(n_inputs, 3, encoding, network)
    else:
        model = fusefield.Encoding(n_inputs, encoding)
    model.to(any_gpu.device).params.data = random(any_gpu, len(model.params), low=-0.3, high=0.3)
    if name == "field":
        model.active_levels = 3
    if name in ("cubic_aligned", "planes_beside_a_grid"):
        model.active_levels -= 0.5
    x = inputs(any_gpu, n_inputs)
    want = evaluate(model._spec, x, model.params.detach().double(), torch.float32)
    assert_close(run_in_a_kernel(any_gpu, model, x), want, 2e-5, "outputs")


def test_a_nan_input_fills_all_its_bins_in_a_device_function(any_gpu):
    model = fusefield.Encoding(2, {"otype": "OneBlob", "n_bins": 32}).to(any_gpu.device)
    outputs = run_in_a_kernel(any_gpu, model, torch.tensor([[torch.nan, 0.3]]).to(any_gpu.device))
    assert outputs[0].isnan().tolist() == [True] * 32 + [False] * 32


def test_two_models_share_a_kernel():
    first, second = fusefield.Encoding(2, grid(n_levels=1)), fusefield.Network(2, 1, mlp(16, 1))
    source = first.device_function("first") + second.device_function("second")
    source += "__global__ void both(float* p) { first(p, p, p); second(p, p, p); }"
    with pytest.raises(TypeError, match="both takes the number of threads and 1 arguments"):
        fusefield.compile_kernel(source, "both")(1)


def every_type(device):
    tensors = torch.zeros(7, dtype=torch.float64), torch.tensor([4, -5], dtype=torch.int32)
    return [*(each.to(device) for each in tensors), None, True, -3, 0.5, -(2**40), 0.1, 7]


def test_arguments_arrive_in_their_declared_types(own_gpu):
    arguments = every_type(own_gpu.device)
    kernel = fusefield.compile_kernel(EVERY_TYPE, "fill")
    kernel(0, *arguments)
    assert not arguments[0].any()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        kernel(7, *arguments, block_size=32)
        assert arguments[0].tolist() == [-5, 1, 1, -3, 0.5, -(2**40), 0.1]
    assert arguments[0]._version > arguments[1]._version


@pytest.mark.parametrize(
    ("position", "argument", "message"),
    [
        (0, torch.zeros(7), "argument 0 of fill has torch.float32, but.*torch.float64"),
        (0, torch.zeros(14).double()[::2], "argument 0 of fill must be contiguous"),
        (1, 5, "argument 1 of fill must be a tensor or None, not int"),
        (4, 200, "argument 4 of fill is 200, but.*int8"),
        (5, torch.ones(()), "argument 5 of fill is tensor"),
        (8, 1.5, "argument 8 of fill is 1.5, but.*uint32"),
        (8, 7, "needs tensors on one NVIDIA GPU of .* 7.5 or newer, but got cpu"),
    ],
)
def test_wrong_arguments_are_named(position, argument, message):
    arguments = every_type("cpu")
    arguments[position] = argument
    with pytest.raises((TypeError, ValueError), match=message):
        fusefield.compile_kernel(EVERY_TYPE, "fill")(7, *arguments)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("__global__ void other() {}", 'identifier "kernel" is undefined'),
        ("__global__ void kernel() {\n  oops;\n}", r'\(2\): error: identifier "oops"'),
        ("__device__ void kernel(int*) {}", "kernel must be a __global__ function"),
        ("__global__ void kernel(int*, float3) {}", "parameter 1 of kernel must be a pointer or"),
    ],
)
def test_wrong_sources_are_named(source, message):
    with pytest.raises(fusefield.KernelError, match=message):
        fusefield.compile_kernel(source, "kernel")


def test_names_must_be_identifiers():
    with pytest.raises(ValueError, match="must be a C\\+\\+ identifier"):
        fusefield.Network(2, 1, mlp()).device_function("a(); b")


def test_the_users_names_may_be_ours_too():
    model = fusefield.Encoding(1, grid(bounds=[[-1], [1]]))
    own = "struct Box {}; struct Grid {}; constexpr int N_INPUTS = 1, N_OUTPUTS = 8;"
    kernel = fusefield.compile_kernel(
        own + model.device_function("Level") + EVALUATE.replace("field", "Level"), "evaluate_all"
    )
    with pytest.raises(TypeError, match="4 arguments"):
        kernel(1)
