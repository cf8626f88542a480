"""The total variation of a model's grids, and its gradient, on the kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusefield.cuda.device import Device
from fusefield.cuda.encodings.grid import active_levels
from fusefield.cuda.encodings.grid_gradient import parameter_gradient
from fusefield.cuda.encodings.jets import Channels, JetSource
from fusefield.cuda.encodings.splines import spline_type
from fusefield.cuda.launch import Launch, Slot, Struct, template
from fusefield.cuda.planning.jobs import fill_array, in_launches
from fusefield.cuda.planning.schedule import Schedule, capacity_for
from fusefield.cuda.planning.slots import SLOTS, Values
from fusefield.cuda.planning.workspace import Workspace, dual_array
from fusefield.cuda.updates.reduction import STORE_GRADIENT, Reduction
from fusefield.reference.variation import Vertices, sides_of, weight_of
from fusefield.specs.encoding import Leaf, map_leaves
from fusefield.specs.grid import MAX_DIMS, Grid, Level
from fusefield.specs.model import ModelSpec

_THREADS = 64  # so that the blocks cover a capacity exactly


class VariationKernels:
    """Takes float32 parameters that are contiguous and aligned."""

    def __init__(self, spec: ModelSpec, n_samples: int, gpu: Device) -> None:
        n_axes, self._n_samples = Vertices.of(spec).n_axes, n_samples
        self._spec = ModelSpec(n_axes, map_leaves(spec.encoding, _on_vertices), spec.network)
        self._backward = Schedule(self._spec, torch.float32, gpu, self._plan_backward)
        self._forward = Schedule(
            self._spec, torch.float32, gpu, self._plan_forward, self._backward.chunk
        )
        self.fit = self._n_samples <= self._backward.chunk

    def value(self, params: Tensor, draws: Tensor) -> Tensor:
        n_levels = sum(len(grid.levels) for grid in self._spec.grids)
        sums = params.new_empty(n_levels * capacity_for(len(draws)) // 32)
        self._forward.run(Values(draws.data_ptr(), len(draws), params.data_ptr(), sums.data_ptr()))
        return sums.sum()

    def gradient(self, params: Tensor, draws: Tensor, upstream: Tensor) -> Tensor:
        gradient = torch.empty_like(params)
        others = gradient[self._spec.n_network_params :]
        gradient[: self._spec.n_network_params].zero_()
        others[sum(grid.n_params for grid in self._spec.grids) :].zero_()
        tensors = dict(upstream=upstream.data_ptr(), gradient=gradient.data_ptr())
        self._backward.run(Values(draws.data_ptr(), len(draws), params.data_ptr(), **tensors))
        return gradient

    def _plan_forward(self, work: Workspace) -> list[Launch]:
        launches, sums = [], SLOTS.outputs
        for source in self._sources(work, sums):
            for levels in in_launches(source.grid.levels):
                launches.append(_differences(source, levels, sums, is_backward=False))
                sums += 4 * len(levels) * work.capacity // 32
        return launches

    def _plan_backward(self, work: Workspace) -> list[Launch]:
        widest = max(grid.width for grid in work.spec.grids)
        planes = work.allocate_planes(widest * Channels(work.spec.n_inputs).count)
        launches, left = [], Reduction(STORE_GRADIENT)
        for source in self._sources(work, planes):
            for levels in in_launches(source.grid.levels):
                launches.append(_differences(source, levels, planes, is_backward=True))
            more, left = parameter_gradient(source, left)
            launches += more
        return launches + left.launches()

    def _sources(self, work: Workspace, planes: Slot) -> Iterator[_VertexSource]:
        for grid in work.spec.grids:
            place = dual_array(planes), -grid.levels[0].first_feature
            yield _VertexSource(work, grid, *place, Channels(work.spec.n_inputs), self._n_samples)


@dataclass(frozen=True)
class _VertexSource(JetSource):
    n_samples: int

    includes = (*JetSource.includes, "grids/vertices.cuh")

    def grid_type(self, grid: Grid) -> str:
        return spline_type(self.work.spec, grid, "Vertices")

    def level(self, level: Level) -> Struct:
        sides = sides_of(self.grid, level)
        n_vertices = math.prod(sides)
        return super().level(level) | dict(
            scales=(1.0,) * MAX_DIMS,
            sides=fill_array(sides, MAX_DIMS),
            n_listed=n_vertices * (n_vertices <= self.n_samples),
            weight=weight_of(self.grid, level, min(n_vertices, self.n_samples)),
        )


def _differences(
    source: _VertexSource, levels: Sequence[Level], results: Slot, is_backward: bool
) -> Launch:
    grid, capacity = source.grid, source.work.capacity
    return Launch(
        "variation",
        template("Variation", source.grid_type(grid), source.channels.count, is_backward),
        (capacity // _THREADS, len(levels)),
        _THREADS,
        dict(
            draws=SLOTS.x,
            params=SLOTS.params,
            upstream=SLOTS.upstream,
            results=results,
            n_samples=SLOTS.n_samples,
            stride=capacity,
            active=active_levels(grid, levels),
            levels=fill_array([source.level(level) for level in levels]),
        ),
    )


def _on_vertices(leaf: Leaf) -> Leaf:
    """A grid with the same tables, whose inputs are the first draws of each sample."""
    if not isinstance(leaf, Grid):
        return leaf
    return replace(
        leaf,
        inputs=tuple(range(len(leaf.inputs))),
        interpolation="Linear",
        stochastic_interpolation=False,
        to_unit_cube=None,
    )
