"""Times each kind of standalone encoding against its reference under torch.compile.

    python benchmarks/encodings_alone.py [NAME ...]

torch.compile takes a few minutes for all of them the first time.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusefield
from fusefield.reference.model import evaluate
from timing import N_BATCHES, microseconds

BATCH = 2**18
_GRID = {"otype": "HashGrid", "n_levels": 8, "per_level_scale": 1.8}
_PARTS = [{**_GRID, "n_levels": 4}, {"otype": "SphericalHarmonics"}]
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "Identity": (32, {"otype": "Identity", "scale": 2}),
    "Frequency": (3, {"otype": "Frequency"}),
    "TriangleWave": (3, {"otype": "TriangleWave"}),
    "OneBlob-16": (3, {"otype": "OneBlob"}),
    "OneBlob-64": (2, {"otype": "OneBlob", "n_bins": 64}),
    "Harmonics-4": (3, {"otype": "SphericalHarmonics"}),
    "Harmonics-8": (3, {"otype": "SphericalHarmonics", "degree": 8}),
    "NRC": (14, {"otype": "NRC"}),
    "HashGrid": (3, _GRID),
    "Composite": (
        6,
        {"otype": "Composite", "nested": [{**p, "n_dims_to_encode": 3} for p in _PARTS]},
    ),
}


def time_both_ways(function: Callable[[Tensor], Tensor], module: Any) -> tuple[float, float]:
    """Inference, and forward and backward to inputs and parameters."""
    xs = [torch.rand(BATCH, module.n_input_dims, device="cuda") for _ in range(N_BATCHES)]
    leaves = [x.clone().requires_grad_() for x in xs]
    upstream = torch.rand(BATCH, module.n_output_dims, device="cuda", dtype=torch.float16)

    def forward_backward(i: int) -> None:
        torch.autograd.grad(function(leaves[i]), (leaves[i], module.params), upstream)

    with torch.no_grad():
        inference = microseconds(lambda i: function(xs[i]))
    return inference, microseconds(forward_backward)


def compare(name: str) -> str:
    module = fusefield.Encoding(*CASES[name])
    spec, params = module._spec, module.params
    torch.compiler.reset()
    compiled = torch.compile(lambda x: evaluate(spec, x, params, torch.float32).half())
    times = zip(time_both_ways(module, module), time_both_ways(compiled, module), strict=True)
    return f"{name:14}" + "".join(f"{ours:12}{theirs:12}" for ours, theirs in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().names or CASES
    print(f"{'microseconds':14}{'inference':>12}{'compiled':>12}{'+ backward':>12}{'compiled':>12}")
    for name in names:
        print(compare(name), flush=True)


if __name__ == "__main__":
    main()
