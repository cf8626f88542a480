"""Named parts of a module's flat `params`. Each access looks at the module's `params` of now."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusefield.specs.model import ModelSpec


@dataclass(frozen=True)
class _Slice:
    params: Callable[[], Tensor] = field(repr=False)
    start: int
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        return self.params().narrow(0, self.start, torch.Size(self.shape).numel()).view(self.shape)

    def write(self, name: str, values: object) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
        if values.shape != self.shape:
            raise ValueError(f"{name} must have shape {self.shape}, not {tuple(values.shape)}")
        with torch.no_grad():
            self.read().copy_(values.clone())  # they may be another view of the same memory


class Layer:
    """One matrix as it is stored, padding included, and its biases. Assigning copies values in."""

    __slots__ = ("_bias", "_weight")

    def __init__(self, weight: _Slice, bias: _Slice | None) -> None:
        self._weight = weight
        self._bias = bias

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], as in `torch.nn.Linear`."""
        return self._weight.read()

    @weight.setter
    def weight(self, values: Tensor) -> None:
        self._weight.write("weight", values)

    @property
    def bias(self) -> Tensor | None:
        return self._bias.read() if self._bias else None

    @bias.setter
    def bias(self, values: Tensor) -> None:
        if not self._bias:
            raise ValueError('this network has no biases: its configuration needs "bias": true')
        self._bias.write("bias", values)

    def __repr__(self) -> str:
        return f"Layer(shape={self._weight.shape}, bias={self._bias is not None})"


class Level:
    """One level of a grid. Assigning to `table` copies values in."""

    __slots__ = ("_resolution", "_table")

    def __init__(self, table: _Slice, resolution: int | tuple[int, ...]) -> None:
        self._table = table
        self._resolution = resolution

    @property
    def table(self) -> Tensor:
        """[entries, features]."""
        return self._table.read()

    @table.setter
    def table(self, values: Tensor) -> None:
        self._table.write("table", values)

    @property
    def resolution(self) -> int | tuple[int, ...]:
        """Vertices per axis: a tuple if the axes differ."""
        return self._resolution

    @property
    def offset(self) -> int:
        """Where the table starts in `params`."""
        return self._table.start

    def __repr__(self) -> str:
        sizes = f"resolution={self.resolution}, shape={self._table.shape}"
        return f"Level({sizes}, offset={self.offset})"


def layers_of(spec: ModelSpec, params: Callable[[], Tensor]) -> tuple[Layer, ...]:
    if not spec.network:
        return ()
    layers, first_weight, first_bias = [], 0, spec.network.n_weights
    for rows, columns in spec.matrices:
        bias = _Slice(params, first_bias, (rows,)) if spec.network.bias else None
        layers.append(Layer(_Slice(params, first_weight, (rows, columns)), bias))
        first_weight += rows * columns
        first_bias += rows
    return tuple(layers)


def levels_of(spec: ModelSpec, params: Callable[[], Tensor]) -> tuple[Level, ...]:
    levels = []
    for grid in spec.grids:
        for level in grid.levels:
            start = spec.n_network_params + level.first_param
            table = _Slice(params, start, (level.n_entries, grid.n_features_per_level))
            sides = tuple(grid.resolutions_of(level))
            levels.append(Level(table, sides if len(set(sides)) > 1 else level.resolution))
    return tuple(levels)
