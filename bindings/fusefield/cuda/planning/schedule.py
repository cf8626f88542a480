"""A pass's plans by batch size, and the largest batch that one run of it takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusefield.cuda.device import Device, Plan
from fusefield.cuda.launch import Launch
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.model import ModelSpec

MAX_SCRATCH_BYTES = 900 * 2**20
MAX_GRID_SAMPLES = 2**20  # what ExactSums can hold if all of them meet in one entry
_USUAL_GRID_SAMPLES = 2**19
_MAX_ELEMENTS = 2**30  # kernels keep offsets within a chunk in 32 bits
_MIN_CAPACITY = 64
_MAX_REMEMBERED_SIZES = 4096

Planner = Callable[[Workspace], list[Launch]]


class Ready(NamedTuple):
    plan: Plan
    scratch_bytes: int
    n_kept_floats: int  # of features, activations and slopes


def capacity_for(n_samples: int) -> int:
    """Rounds up by a quarter at most, so that changing batch sizes need few plans."""
    step = max(1 << (n_samples - 1).bit_length() >> 3, _MIN_CAPACITY)
    return -(-n_samples // step) * step


def largest_chunk(spec: ModelSpec, dtype: torch.dtype, gpu: Device, planner: Planner) -> int:
    widest = max(spec.n_inputs, spec.encoding.width, spec.n_outputs)
    chunk = 1 << (_MAX_ELEMENTS // widest).bit_length() - 1

    def fits(capacity: int) -> bool:
        work = Workspace(spec, dtype, gpu.limits, capacity)
        planner(work)
        return work.scratch_bytes <= MAX_SCRATCH_BYTES

    if spec.grids:
        chunk = min(chunk, MAX_GRID_SAMPLES)
        # float32 sums scale by their own largest term, of which one sample may bring several.
        # And sizes between these two would cost memory, but spare few batches a chunk.
        if dtype is torch.float32 or not fits(chunk):
            chunk = min(chunk, _USUAL_GRID_SAMPLES)
    if fits(chunk):
        return chunk
    while chunk > _MIN_CAPACITY and not fits(chunk := chunk // 2):
        pass
    larger = (capacity_for(chunk * quarters // 4) for quarters in (7, 6, 5))
    return next(filter(fits, larger), chunk)


class Schedule(dict[int, Ready]):
    """Maps a number of samples, at most `chunk`, to a plan. A dict, because it is on hot paths.

    The kernels of `likely_next` are compiled along with the first plan's.
    """

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        gpu: Device,
        planner: Planner,
        chunk: int = 0,
        likely_next: Planner | None = None,
    ) -> None:
        self._likely_next = likely_next
        self._spec, self._dtype, self._gpu, self._planner = spec, dtype, gpu, planner
        self._by_capacity: dict[int, Ready] = {}
        self.chunk = chunk or largest_chunk(spec, dtype, gpu, planner)

    def run(self, values: Any, more: tuple[int, ...] = ()) -> None:
        """`values` is a record of the plan's values, which has `n_samples`."""
        plan, scratch_bytes, _ = self[values.n_samples]
        self._gpu.run_with_scratch(plan, scratch_bytes, values + more)

    def __missing__(self, n_samples: int) -> Ready:
        capacity = capacity_for(n_samples)
        ready = self._by_capacity.get(capacity)
        if ready is None:
            work = Workspace(self._spec, self._dtype, self._gpu.limits, capacity)
            launches = self._planner(work)
            if self._likely_next and not self._by_capacity:
                other = Workspace(self._spec, self._dtype, self._gpu.limits, capacity)
                self._gpu.preload([*launches, *self._likely_next(other)])
            ready = Ready(self._gpu.plan(launches), work.scratch_bytes, work.memory.kept // 4)
            self._by_capacity[capacity] = ready
        if len(self) >= _MAX_REMEMBERED_SIZES:
            self.clear()
        self[n_samples] = ready
        return ready


class Schedules(dict[tuple[Any, ...], Schedule]):
    """Maps a function that plans a pass, and its arguments after the workspace, to a schedule.

    Without a `chunk`, each takes the largest that fits. `adapt` changes each planner.
    """

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        gpu: Device,
        chunk: int = 0,
        adapt: Callable[[Planner], Planner] = lambda planner: planner,
    ) -> None:
        self._model, self.chunk, self._adapt = (spec, dtype, gpu), chunk, adapt

    def __missing__(self, key: tuple[Any, ...]) -> Schedule:
        plan, *arguments = key
        planner = self._adapt(lambda work: plan(work, *arguments))
        self[key] = Schedule(*self._model, planner, self.chunk)
        return self[key]
