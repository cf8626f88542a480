"""Where a pass's matrix products find their weights and biases, rounded and padded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusefield.cuda.launch import NULL, Argument, Int64, Launch, Slot, Struct, ceil_div, template
from fusefield.cuda.layered.between import THREADS, Layer
from fusefield.cuda.layered.gemm import padded
from fusefield.cuda.layered.slots import SLOTS
from fusefield.cuda.planning.jobs import fill_array, in_launches
from fusefield.cuda.planning.workspace import Workspace

_SPARE_BIASES = 256  # products read those of whole tiles
_MAX_JOBS = 8
_MAX_BYTES_AHEAD = 2**23  # beside larger matrices' products, a launch for each does not matter


class _Job(NamedTuple):
    n_threads: int
    argument: Argument


class PaddedWeights:
    """Matrices that fit side by side are padded together, ahead of the pass. Others take turns."""

    def __init__(self, work: Workspace, layers: Sequence[Layer]) -> None:
        self._work = work
        sizes = [self._n_bytes(layer) for layer in layers]
        self._room = min(2 * sum(sizes), _MAX_BYTES_AHEAD)  # a pass may need them both ways
        self._next, self._turns = work.allocate(self._room), work.allocate(max(sizes))
        self._biases = {each: work.allocate(4 * _n_biases(each)) for each in layers if each.biases}
        self._places: dict[tuple[Layer, bool], Slot] = {}
        self._jobs_ahead: list[_Job] = []

    def biases(self, layer: Layer) -> Slot | Int64:
        """They are there once the layer's weights are."""
        return self._biases.get(layer, NULL)

    def place(self, layer: Layer, transposes: bool) -> tuple[list[Launch], Slot]:
        """What must run right before the product, and where that finds the matrix."""
        key, n_bytes = (layer, transposes), self._n_bytes(layer)
        if key not in self._places:
            if n_bytes > self._room:
                return [self._launch([self._job(layer, transposes, self._turns)])], self._turns
            self._places[key] = self._next
            self._jobs_ahead.append(self._job(layer, transposes, self._next))
            self._next, self._room = self._next + n_bytes, self._room - n_bytes
        return [], self._places[key]

    def ahead_of(self, launches: list[Launch]) -> list[Launch]:
        """Completes a pass, which uses no matrices but those placed so far."""
        return [*map(self._launch, in_launches(self._jobs_ahead, _MAX_JOBS)), *launches]

    def _n_bytes(self, layer: Layer) -> int:
        n_rows, n_columns = layer.padded_shape
        return n_rows * n_columns * self._work.dtype.itemsize

    def _job(self, layer: Layer, transposes: bool, target: Slot) -> _Job:
        own, (n_rows, n_columns), n_biases = layer.own, layer.padded_shape, _n_biases(layer)
        argument: Struct = dict(
            weights=SLOTS.params + own.offset,
            biases=SLOTS.params + layer.biases.offset if layer.biases else NULL,
            padded=target,
            padded_biases=self.biases(layer),
            n_rows=own.n_rows,
            n_columns=own.stride if layer.skip else own.n_columns,
            stride=own.stride,
            n_padded_rows=n_rows,
            n_padded_columns=n_columns,
            transposes=transposes,
            first_of_gap=own.n_columns,
            end_of_gap=padded(own.n_columns),
            n_padded_biases=n_biases,
        )
        return _Job(max(n_rows * n_columns // 4, n_biases), argument)

    def _launch(self, jobs: Sequence[_Job]) -> Launch:
        return Launch(
            "layer_weights",
            template("PadWeights", self._work.storage_type, _MAX_JOBS),
            (ceil_div(max(job.n_threads for job in jobs), THREADS), len(jobs)),
            THREADS,
            dict(jobs=fill_array([job.argument for job in jobs], _MAX_JOBS)),
        )


def _n_biases(layer: Layer) -> int:
    return layer.padded_shape[0] + _SPARE_BIASES if layer.biases else 0
