"""The modules recorded from tiny-cuda-nn, and how to observe ours in the same way."""

import functools
import json
from pathlib import Path

import numpy as np
import torch

ROWS = 64
FOLDER = Path(__file__).parents[1] / "recorded"
CASES = json.loads((FOLDER / "modules.json").read_text())
with np.load(FOLDER / "modules.npz") as _arrays:
    RECORDED = dict(_arrays)


def pattern(n, salt, device):
    """n reproducible values in [0, 1), multiples of 2^-24."""
    values = torch.empty(n, device=device)
    chunk = 2**16 if values.is_cpu else 2**24  # a CPU is several times as fast within its cache
    for first in range(0, n, chunk):
        h = torch.arange(first, min(first + chunk, n), device=device)
        h = (h + salt * 1_000_003) & 0xFFFFFFFF
        for _ in range(2):
            h = ((h ^ (h >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        values[first : first + chunk] = ((h ^ (h >> 16)) >> 8).float() / 2**24
    return values


@functools.lru_cache(maxsize=1)
def random_signs(n, device):
    return torch.where(pattern(n, 9, device) < 0.5, -1, 1).to(torch.int8)


def sketch(values):
    """Folds a vector of any length into 251 randomly signed sums."""
    signs = random_signs(len(values), values.device)
    signed = torch.nn.functional.pad(values.detach().double() * signs, (0, -len(values) % 251))
    return signed.view(-1, 251).sum(0)


def build(package, case):
    n_inputs, seed = case["n_input_dims"], case.get("seed", 1337)
    if "network" not in case:
        dtype = getattr(torch, case["dtype"]) if "dtype" in case else None
        return package.Encoding(n_inputs, case["encoding"], seed, dtype)
    if "encoding" not in case:
        return package.Network(n_inputs, case["n_output_dims"], case["network"], seed)
    return package.NetworkWithInputEncoding(
        n_inputs, case["n_output_dims"], case["encoding"], case["network"], seed
    )


def observe(module, case):
    n, device = module.params.numel(), module.params.device
    seen = {"sizes": torch.tensor([n, module.n_output_dims]), "initial": sketch(module.params)}

    params = 2 * pattern(n, 1, device) - 1
    if "network" in case:
        params[: case["n_matrix_params"]] *= (4 / case["network"].get("n_neurons", 128)) ** 0.5
    module.params.data.copy_(params.half())

    low, high = case.get("input_range", (0, 1))
    x = (low + (high - low) * pattern(ROWS * module.n_input_dims, 2, "cpu")).view(ROWS, -1)
    x = x.to(device).requires_grad_()
    y = module(x)
    upstream = ((pattern(y.numel(), 3, device) - 0.5) / 16).half().view(y.shape).to(y.dtype)
    second_order = case.get("second_order", False)
    dx, dparams = torch.autograd.grad(y, (x, module.params), upstream, create_graph=second_order)
    seen |= {"output": y, "input_grad": dx, "params_grad": sketch(dparams)}
    if second_order:
        direction = (pattern(dx.numel(), 4, device).view(dx.shape) - 0.5) / 64
        ddx, ddparams = torch.autograd.grad(dx, (x, module.params), direction)
        seen |= {"input_grad2": ddx, "params_grad2": sketch(ddparams)}
    return {quantity: value.detach().double().cpu().numpy() for quantity, value in seen.items()}
