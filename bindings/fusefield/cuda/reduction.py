"""Launches of src/kernels/reduce_gradient.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusefield.cuda.grid import MAX_LEVELS_PER_LAUNCH, fill_array, in_launches
from fusefield.cuda.launch import NULL, Argument, Launch, Slot, ceil_div, template
from fusefield.cuda.workspace import LOSS, Sink

_THREADS = 256
_MAX_SEGMENTS = MAX_LEVELS_PER_LAUNCH + 1
_MAX_BLOCKS = 128
_PARTS_IN_FLIGHT = 6


@dataclass(frozen=True)
class Partials:
    """`n_parts` partial sums of the gradient of a range of parameters."""

    sums: Slot
    first_param: int
    n_params: int
    n_parts: int
    n_features: int = 1
    is_matrix: bool = False

    @property
    def n_lanes(self) -> int:
        """Lanes that share a sum, so that none adds a long chain."""
        return min(1 << (ceil_div(self.n_parts, _PARTS_IN_FLIGHT) - 1).bit_length(), 16)

    @property
    def argument(self) -> Argument:
        sizes = self.first_param, self.n_params, self.n_parts, self.n_lanes
        return self.sums, *sizes, self.n_features.bit_length() - 1, self.is_matrix


def reduce_gradient(
    partials: Sequence[Partials], sink: Sink, losses: tuple[Slot, int] | None
) -> list[Launch]:
    """`losses` is where the partial losses lie, and their number."""
    alignment = math.gcd(4, *(p.first_param for p in partials), *(p.n_params for p in partials))
    kernel = template("ReduceGradient", alignment, sink.type)
    launches: list[Launch] = []
    for segments in in_launches(partials, _MAX_SEGMENTS):
        n_threads = max(segment.n_params // alignment * segment.n_lanes for segment in segments)
        blocks = 1 + min(ceil_div(n_threads, _THREADS), _MAX_BLOCKS), len(segments)
        loss = (losses[0], LOSS, losses[1]) if losses and not launches else (NULL, NULL, 0)
        array = fill_array([segment.argument for segment in segments], _MAX_SEGMENTS)
        launches.append(
            Launch(
                "reduce_gradient",
                kernel,
                blocks,
                _THREADS,
                (*loss, sink.arguments, array),
                4 * _THREADS // 32,
            )
        )
    return launches
