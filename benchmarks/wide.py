"""Wide networks against the same in PyTorch on cuBLAS, and our float32 product against SGEMM.

Prints microseconds for 4 hidden layers and a batch of 2^18. Rows that say "against" compare with
our own plain network instead of PyTorch's. A last table has the inference of quantised networks and
workloads beside that of their float16 originals.
"""

import argparse
import itertools
from typing import Any

import torch
from torch import Tensor

import fusefield
from fusefield.cuda.device import device_for
from fusefield.cuda.launch import Launch, Slot
from fusefield.cuda.layered.gemm import Gemm
from fusefield.cuda.layered.layers import plain_activation, unscale
from timing import N_BATCHES, Call, build, load_workloads, make_batches, microseconds, module_calls

BATCH = 2**18
N_INPUTS, N_OUTPUTS, N_HIDDEN_LAYERS = 32, 16, 4
DISTANCE_FIELD = {
    "activation": "Softplus",
    "softplus_beta": 100,
    "bias": True,
    "skip_connections": [2],
}
PRECISIONS = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "tf32": torch.float32,
    "float32": torch.float32,
}
QUANTIZED_WIDTHS = 16, 32, 64, 128, 192, 256, 512


class PlainNetwork(torch.nn.Module):
    """Its weights and inputs are in `dtype` already, so it has nothing to convert."""

    def __init__(self, width: int, dtype: torch.dtype, **keys: Any) -> None:
        super().__init__()
        self.skips = keys.get("skip_connections", [])
        self.activation = (
            torch.nn.Softplus(keys["softplus_beta"])
            if "softplus_beta" in keys
            else torch.nn.ReLU(inplace=True)
        )
        widths = [N_INPUTS, *[width] * N_HIDDEN_LAYERS, N_OUTPUTS]
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(n + N_INPUTS * (i in self.skips), m, bias=keys.get("bias", False))
            for i, (n, m) in enumerate(itertools.pairwise(widths))
        ).to("cuda", dtype)

    def forward(self, x: Tensor) -> Tensor:
        values = x
        for i, layer in enumerate(self.layers):
            values = self.activation(values) if i else values
            values = layer(torch.cat((values, x), dim=1) if i in self.skips else values)
        return values

    def value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        outputs = self(x)
        return outputs, torch.autograd.grad(outputs[:, 0].sum(), x, create_graph=True)[0]


def our_network(width: int, dtype: torch.dtype, **keys: Any) -> torch.nn.Module:
    config = {"otype": "CutlassMLP", "n_neurons": width, "n_hidden_layers": N_HIDDEN_LAYERS, **keys}
    return fusefield.Network(N_INPUTS, N_OUTPUTS, config, dtype=dtype)


def eikonal_call(model: Any, x: Tensor) -> Call:
    def call(i: int) -> None:
        outputs, normals = model.value_and_gradient(x[i])
        lengths = normals.float().norm(dim=1)
        loss = outputs[:, 0].float().abs().mean() + (lengths - 1).square().mean()
        torch.autograd.grad(loss, list(model.parameters()))

    return call


def compare_networks(width: int, precision: str) -> None:
    dtype = PRECISIONS[precision]
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    x = torch.rand(N_BATCHES, BATCH, N_INPUTS, device="cuda")
    targets = torch.rand(1, BATCH, N_OUTPUTS, device="cuda")
    ours = module_calls(our_network(width, dtype), x, targets)
    theirs = module_calls(PlainNetwork(width, dtype), x.to(dtype), targets)
    for name in ours:
        report(width, precision, name, microseconds(ours[name]), microseconds(theirs[name]))
    biased = module_calls(our_network(width, dtype, bias=True), x, targets)
    for name, label in zip(ours, ("inference", "training"), strict=True):
        times = microseconds(biased[name]), microseconds(ours[name])
        report(width, precision, f"biased_{label}_against", *times)


def compare_eikonal_steps(width: int, precision: str) -> None:
    """The gradient of a loss on one output and on its input gradient."""
    dtype = PRECISIONS[precision]
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    x = torch.rand(N_BATCHES, BATCH, N_INPUTS, device="cuda")
    ours = eikonal_call(our_network(width, dtype, **DISTANCE_FIELD), x)
    theirs = eikonal_call(PlainNetwork(width, dtype, **DISTANCE_FIELD), x.to(dtype))
    report(width, precision, "eikonal_step", microseconds(ours), microseconds(theirs))


def compare_eight_bits(name: str, model: Any, x: Tensor) -> None:
    def inference(module: torch.nn.Module) -> float:
        with torch.no_grad():
            return microseconds(lambda i: module(x[i]))

    typical = x[0, :: x.shape[1] // 4096]
    dtypes = torch.int8, torch.float8_e4m3fn
    copies = [fusefield.quantize(model, typical, dtype, max_error=None) for dtype in dtypes]
    print(f"{name:17}", *(f"{inference(each):9.1f}" for each in (model, *copies)))


def compare_quantized_models() -> None:
    print(f"{'inference':17} {'float16':>9} {'int8':>9} {'FP8':>9}")
    x = torch.rand(N_BATCHES, BATCH, N_INPUTS, device="cuda")
    for width in QUANTIZED_WIDTHS:
        compare_eight_bits(f"width {width}", our_network(width, torch.float16), x)
    for name, workload in load_workloads().items():
        compare_eight_bits(name, build(fusefield, workload), make_batches(workload, 1)[0])


def compare_float32_products(width: int) -> None:
    """A hidden layer with its ReLU, and its weight gradient but for the last sum over splits."""
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    rows, deltas, results = torch.randn(3, BATCH, width, device="cuda")
    weights, scale = torch.randn(width, width, device="cuda"), torch.ones(2, device="cuda")
    gpu = device_for(rows.device)
    assert gpu
    a, b, c, n_samples, unit = map(Slot, range(5))
    gemm = Gemm(torch.float32, False, gpu.limits, n_samples, BATCH)
    relu = plain_activation(torch.float32, "ReLUActivation")

    def compare(name: str, launch: Launch, left: Tensor, right: Tensor, transposed: bool) -> None:
        plan = gpu.plan([launch])
        values = left.data_ptr(), right.data_ptr(), results.data_ptr(), BATCH, scale.data_ptr()
        ours = microseconds(lambda _: gpu.run(plan, *values))
        theirs = microseconds(lambda _: (left.T if transposed else left) @ right)
        report(width, "float32", name, ours, theirs)

    compare("gemm_by_weights", gemm.by_weights(a, b, c, width, width, relu), rows, weights, False)
    launch = gemm.over_samples(a, b, c, width, width, unscale(unit))
    compare("gemm_over_samples", launch, deltas, rows, True)


def report(width: int, precision: str, name: str, ours: float, theirs: float) -> None:
    print(f"{width:5} {precision:9} {name:26} {ours:9.0f} {theirs:9.0f} {theirs / ours:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="*", default=[192, 512, 1024])
    parser.add_argument("--precisions", choices=PRECISIONS, nargs="+", default=list(PRECISIONS))
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    print(f"{'width':5} {'precision':9} {'':26} {'Fusefield':>9} {'PyTorch':>9} {'speed-up':>8}")
    for width in arguments.widths:
        for precision in arguments.precisions:
            compare_networks(width, precision)
            compare_eikonal_steps(width, precision)
        if "float32" in arguments.precisions:
            compare_float32_products(width)
    if "float16" in arguments.precisions:
        compare_quantized_models()


if __name__ == "__main__":
    main()
