"""Launches of src/kernels/reduce_gradient.cu."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusefield.cuda.launch import NULL, Argument, Launch, Slot, Struct, ceil_div, template
from fusefield.cuda.planning.jobs import NO_BLOCK, in_launches
from fusefield.cuda.planning.slots import SLOTS

_THREADS = 256
_MAX_SEGMENTS = 18
_PARTS_IN_FLIGHT = 4
_MAX_LANES = 16
_MAX_LENT_SUMS = 2**22  # keeps lent blocks within a launch's 65,535 rows


@dataclass(frozen=True)
class Sink:
    """What takes a finished gradient: a type from gradient_sinks.cuh, and its arguments."""

    type: str
    arguments: Struct


STORE_GRADIENT = Sink("StoreGradient", dict(gradient=SLOTS.gradient, accumulate=SLOTS.first_sample))


@dataclass(frozen=True)
class Partials:
    """`n_parts` partial sums of the gradient of a range of parameters."""

    sums: Argument
    first_param: int
    n_params: int
    n_parts: int
    n_features: int = 1
    is_matrix: bool = False

    def n_lanes(self, most: int) -> int:
        """Lanes that share a sum, so that none adds a long chain."""
        return min(1 << (ceil_div(self.n_parts, _PARTS_IN_FLIGHT) - 1).bit_length(), most)

    def as_segment(self, first_block: int, n_lanes: int) -> Struct:
        return dict(
            partials=self.sums,
            first_block=first_block,
            first_param=self.first_param,
            n_params=self.n_params,
            n_parts=self.n_parts,
            n_lanes=n_lanes,
            feature_bits=self.n_features.bit_length() - 1,
            is_matrix=self.is_matrix,
        )


@dataclass(frozen=True)
class Reduction:
    """What is left to do when all partial sums are written."""

    sink: Sink
    partials: tuple[Partials, ...] = ()
    losses: tuple[Slot, int] | None = None  # where the partial losses lie, and their number

    def launches(self) -> list[Launch]:
        launches = []
        for i, segments in enumerate(in_launches(self.partials, _MAX_SEGMENTS)):
            part = Reduction(self.sink, tuple(segments), None if i else self.losses)
            kernel, n_blocks, arguments = part.as_kernel(_THREADS)
            launches.append(
                Launch("reduce_gradient", kernel, (n_blocks, 1), _THREADS, arguments, _THREADS // 8)
            )
        return launches

    @property
    def fits_in_another_launch(self) -> bool:
        n_sums = sum(each.n_params * each.n_lanes(_MAX_LANES) for each in self.partials)
        return len(self.partials) <= _MAX_SEGMENTS and n_sums <= _MAX_LENT_SUMS

    def as_kernel(
        self, threads: int, max_segments: int = _MAX_SEGMENTS, max_lanes: int = _MAX_LANES
    ) -> tuple[str, int, Struct]:
        """The type, the number of blocks and the arguments."""
        alignment = math.gcd(4, *(n for p in self.partials for n in (p.first_param, p.n_params)))
        segments: list[Struct] = []
        n_blocks = 1
        for each in self.partials:
            n_lanes = each.n_lanes(max_lanes)
            segments.append(each.as_segment(n_blocks, n_lanes))
            n_blocks += ceil_div(each.n_params // alignment * n_lanes, threads)
        segments += [Partials(NULL, 0, 0, 0).as_segment(NO_BLOCK, 0)] * (
            max_segments - len(segments)
        )
        partial_losses, n_losses = self.losses or (NULL, 0)
        arguments = dict(
            partial_losses=partial_losses,
            loss=SLOTS.loss if self.losses else NULL,
            n_partial_losses=n_losses,
            sink=self.sink.arguments,
            segments=tuple(segments),
        )
        kernel = template("ReduceGradient", alignment, max_segments, self.sink.type)
        return kernel, n_blocks, arguments
