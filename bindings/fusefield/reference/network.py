"""Multilayer perceptrons."""

import torch
from torch import Tensor
from torch.nn import functional

from fusefield.reference.rounding import round_to
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.network import NetworkSpec


def activate(spec: NetworkSpec, name: str, x: Tensor) -> Tensor:
    function, gain = ACTIVATIONS[name].function, spec.gain_of(name)
    return function(x) if gain is None else function(x, gain)


def split_layers(spec: NetworkSpec, params: Tensor) -> list[tuple[Tensor, Tensor | None]]:
    """Each layer's matrix and biases, as views into the network's parameters."""
    sizes = [rows * columns for rows, columns in spec.matrices]
    parts = params.split(sizes + [rows for rows, _ in spec.matrices] * spec.bias)
    return [
        (parts[i].view(shape), parts[len(sizes) + i] if spec.bias else None)
        for i, shape in enumerate(spec.matrices)
    ]


def run_network(spec: NetworkSpec, encoded: Tensor, params: Tensor, storage: torch.dtype) -> Tensor:
    """Weights and hidden activations are rounded to `storage`. Biases, sums and outputs are not."""
    x = encoded
    for i, (matrix, bias) in enumerate(split_layers(spec, params)):
        if i in spec.skip_connections:
            x = torch.cat((x, encoded), dim=1)
        if i < spec.n_hidden_layers:
            sums = functional.linear(x, round_to(matrix, storage), bias)
            x = round_to(activate(spec, spec.activation, sums), storage)
    matrix, bias = matrix[: spec.n_outputs], None if bias is None else bias[: spec.n_outputs]
    sums = functional.linear(x, round_to(matrix, storage), bias)
    return activate(spec, spec.output_activation, sums)
