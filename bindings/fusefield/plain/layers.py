"""The layers that `torch.nn` lacks. They use PyTorch's own operators and nothing else."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fusefield.reference.encoding import encode
from fusefield.specs.activations import ACTIVATIONS, squareplus
from fusefield.specs.encoding import EncodingSpec


class Sine(nn.Module):
    def __init__(self, frequency: float) -> None:
        super().__init__()
        self.frequency = frequency

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(self.frequency * x)

    def extra_repr(self) -> str:
        return f"frequency={self.frequency:g}"


class Exponential(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(x)


class Squareplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return squareplus(x)


class SkipNetwork(nn.Module):
    """Runs `layers` in turn, and appends its input to that of each Linear with a listed number."""

    def __init__(self, layers: Iterable[nn.Module], skip_connections: Iterable[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.skip_connections = tuple(skip_connections)

    def forward(self, inputs: Tensor) -> Tensor:
        x, n_linears = inputs, 0
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                if n_linears in self.skip_connections:
                    x = torch.cat((x, inputs), dim=-1)
                n_linears += 1
            x = layer(x)
        return x

    def extra_repr(self) -> str:
        return f"skip_connections={list(self.skip_connections)}"


class PlainEncoding(nn.Module):
    """The given columns of an encoding. `tables` holds all its grids' levels in a row."""

    def __init__(
        self, spec: EncodingSpec, n_inputs: int, tables: Tensor, columns: list[int]
    ) -> None:
        super().__init__()
        self._spec = spec
        self._columns = columns
        self._is_prefix = columns == list(range(len(columns)))
        self.n_input_dims = n_inputs
        self.n_output_dims = len(columns)
        self.tables = nn.Parameter(tables) if tables.numel() else None

    def forward(self, x: Tensor) -> Tensor:
        if not x.dim() or x.shape[-1] != self.n_input_dims:
            raise ValueError(f"the input has shape {x.shape}, but needs [..., {self.n_input_dims}]")
        rows = x.reshape(-1, self.n_input_dims)
        tables = rows.new_empty(0) if self.tables is None else self.tables
        encoded = encode(self._spec, rows, tables, tables.dtype, seed=0)
        kept = encoded[:, : self.n_output_dims] if self._is_prefix else encoded[:, self._columns]
        return kept.reshape(*x.shape[:-1], self.n_output_dims)

    def extra_repr(self) -> str:
        kinds = ", ".join(type(leaf).__name__ for leaf in self._spec.leaves)
        return f"{kinds}, n_input_dims={self.n_input_dims}, n_output_dims={self.n_output_dims}"


def activation_layer(name: str, gain: float | None) -> nn.Module:
    kind = globals().get(ACTIVATIONS[name].layer) or getattr(nn, ACTIVATIONS[name].layer)
    layer: nn.Module = kind() if gain is None else kind(gain)
    return layer
