"""The total variation of a model's grids, in a few operations per grid whatever its levels.

A fine level has far too many vertices to visit, so a fresh sample of them stands for it. Each
vertex is compared with its upper neighbour along every axis, or with itself at the boundary.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.reference.grid import entries_of, strides_of
from fusefield.reference.pcg32 import UINT32_MASK
from fusefield.specs.grid import Grid, Level
from fusefield.specs.model import ModelSpec, param_sizes

_MAX_SIDE = 2**31  # no position lies in a cell beyond


def sides_of(grid: Grid, level: Level) -> list[int]:
    return [min(side, _MAX_SIDE) for side in grid.resolutions_of(level)]


def weight_of(grid: Grid, level: Level, n_vertices: int) -> float:
    """One over the number of differences that are expected not to lie at the boundary."""
    n_edges = n_vertices * sum(1 - 1 / side for side in sides_of(grid, level))
    return 1 / (n_edges * grid.n_features_per_level) if n_edges else 0.0


class Vertices(NamedTuple):
    """Of a model's largest level, and its grid with the most axes."""

    n_vertices: int
    n_axes: int

    @classmethod
    def of(cls, spec: ModelSpec) -> Vertices:
        counts = (math.prod(sides_of(grid, level)) for grid in spec.grids for level in grid.levels)
        return cls(max(counts, default=1), max((len(g.inputs) for g in spec.grids), default=1))

    def draw(
        self, n_samples: int, generator: torch.Generator | None, device: torch.device
    ) -> Tensor:
        """[samples, axes] of 32 bits, which choose a vertex of every level with more than that."""
        if n_samples >= self.n_vertices:
            return torch.zeros((self.n_vertices, self.n_axes), dtype=torch.int32, device=device)
        shape = n_samples, self.n_axes
        return torch.randint(
            -(2**31), 2**31, shape, generator=generator, dtype=torch.int32, device=device
        )


class PlainVariation:
    """Holds its constants on the device, so that a call copies nothing there."""

    def __init__(self, spec: ModelSpec, n_samples: int, device: torch.device) -> None:
        self._sizes = [spec.n_network_params, *param_sizes(spec.encoding)]
        self._grids = [_GridVariation(grid, n_samples, device) for grid in spec.grids]

    def __call__(self, params: Tensor, n_active_levels: int | Tensor, draws: Tensor) -> Tensor:
        if isinstance(n_active_levels, Tensor):  # a live count
            n_active_levels = n_active_levels % 2**32
        network, *tables = torch.split(params, self._sizes)
        terms = [
            grid(table, n_active_levels, draws)
            for grid, table in zip(self._grids, tables, strict=False)
        ]
        if not terms:
            return network[:0].sum(dtype=_sum_dtype(params))
        return sum(terms[1:], terms[0])


class _GridVariation:
    def __init__(self, grid: Grid, n_samples: int, device: torch.device) -> None:
        self._n_features, n_dims = grid.n_features_per_level, len(grid.inputs)
        rows = [torch.zeros((n_dims + 1, 0), dtype=torch.int64, device=device)]
        weights = [torch.zeros(0, dtype=torch.float32, device="cpu")]
        levels = [level for level in grid.levels if level.resolution > 1]
        small = [level for level in levels if math.prod(sides_of(grid, level)) <= n_samples]
        for level in small:
            rows.append(_Levels(grid, [level], device).rows_of_all())
            weights.append(_weights(grid, level, rows[-1].shape[1]))
        self._small_rows = torch.cat(rows, dim=1)

        self._sampled, in_order = [], list(small)
        for hashed in (False, True):
            alike = [level for level in levels if level not in small and level.hashed == hashed]
            if alike:
                self._sampled.append(_Levels(grid, alike, device))
                in_order += alike
                weights += [_weights(grid, level, n_samples) for level in alike]
        self._weights = torch.cat(weights)[:, None].to(device)
        pairs = zip(weights, [0, *map(grid.levels.index, in_order)], strict=True)
        numbers = [torch.full_like(each, number, dtype=torch.uint8) for each, number in pairs]
        self._level_numbers = torch.cat(numbers)[:, None].to(device)

    def __call__(self, params: Tensor, n_active_levels: int | Tensor, draws: Tensor) -> Tensor:
        drawn = [levels.rows_of_some(draws) for levels in self._sampled]
        rows = torch.cat((self._small_rows, *drawn), dim=1) if drawn else self._small_rows
        values = params.view(-1, self._n_features).index_select(0, rows.flatten())
        values = values.to(_sum_dtype(params)).view(*rows.shape, self._n_features)
        own, neighbours = torch.split(values, [1, len(rows) - 1])
        weights = self._weights * (self._level_numbers < n_active_levels)
        return ((neighbours - own).square().sum(0) * weights).sum()


class _Levels:
    """Levels of one grid that are all hashed or all not, indexed together."""

    def __init__(self, grid: Grid, levels: Sequence[Level], device: torch.device) -> None:
        def per_level(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, device=device)[:, None]

        self._grid, self._first = grid, levels[0]
        self._n_dims = len(grid.inputs)
        starts = [level.first_param - grid.levels[0].first_param for level in levels]
        self._first_rows = per_level([start // grid.n_features_per_level for start in starts])
        sides = zip(*(sides_of(grid, level) for level in levels), strict=True)
        self._sides = torch.stack([per_level(axis) for axis in sides])
        self._last_vertices = self._sides[:, None] - 1
        self._sizes = per_level([level.n_entries for level in levels])
        strides = zip(*(strides_of(grid, level) for level in levels), strict=True)
        self._strides = torch.stack([per_level(axis) for axis in strides])[:, None]
        steps = torch.eye(self._n_dims + 1, dtype=torch.int64, device=device)[1:]
        self._steps = steps[..., None, None]

    def rows_of_all(self) -> Tensor:
        sides = sides_of(self._grid, self._first)
        axes = [torch.arange(side, device=self._sides.device) for side in sides]
        vertices = torch.stack(torch.meshgrid(axes, indexing="ij"))
        return self._rows(vertices.view(self._n_dims, 1, -1))

    def rows_of_some(self, draws: Tensor) -> Tensor:
        bits = draws.T[: self._n_dims, None].long() & UINT32_MASK
        return self._rows(bits * self._sides >> 32)

    def _rows(self, vertices: Tensor) -> Tensor:
        """[axes, levels, n] to the table's rows for the vertices, then for their neighbours."""
        stencils = torch.minimum(vertices[:, None] + self._steps, self._last_vertices)
        if self._first.hashed:  # all such levels have one size
            entries = entries_of(self._grid, self._first, list(stencils))
        else:
            entries = ((stencils * self._strides).sum(0) & UINT32_MASK) % self._sizes
        return (entries + self._first_rows).flatten(1)


def _weights(grid: Grid, level: Level, n_vertices: int) -> Tensor:
    weight = weight_of(grid, level, n_vertices)
    return torch.full((n_vertices,), weight, dtype=torch.float32, device="cpu")


def _sum_dtype(params: Tensor) -> torch.dtype:
    return torch.promote_types(params.dtype, torch.float32)
