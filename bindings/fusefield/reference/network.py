"""Multilayer perceptrons and their activations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fusefield.reference.rounding import round_to
from fusefield.specs.network import NetworkSpec

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "None": lambda x: x,
    "ReLU": torch.relu,
    "LeakyReLU": lambda x: functional.leaky_relu(x, 0.01),
    "Exponential": torch.exp,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Squareplus": lambda x: (10 * x + torch.sqrt(100 * x * x + 4)) / 20,
    "Softplus": lambda x: functional.softplus(x, beta=10),
    "Sine": torch.sin,
    "SiLU": functional.silu,
}


def run_network(spec: NetworkSpec, x: Tensor, params: Tensor, storage: torch.dtype) -> Tensor:
    """Weights and hidden activations are rounded to `storage`. Sums and outputs are not."""
    flat = round_to(params, storage).split([rows * columns for rows, columns in spec.matrices])
    *hidden, last = (matrix.view(shape) for matrix, shape in zip(flat, spec.matrices, strict=True))
    for matrix in hidden:
        x = round_to(ACTIVATIONS[spec.activation](functional.linear(x, matrix)), storage)
    return ACTIVATIONS[spec.output_activation](functional.linear(x, last[: spec.n_outputs]))
