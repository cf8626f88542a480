"""What all planners of one pass share: its description, and its memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from fusefield.cuda.launch import (
    CUDA_TYPES,
    NULL,
    SCRATCH,
    Argument,
    Limits,
    Slot,
    Struct,
    ceil_div,
)
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.slots import SLOTS
from fusefield.specs.model import ModelSpec

_SCRATCH_ALIGNMENT = 512


def dual_array(values: Argument, tangents: Argument = NULL) -> Struct:
    """A `DualArray`. Only a second-order pass has tangents."""
    return dict(values=values, tangents=tangents)


@dataclass
class Memory:
    """The bytes that a pass has asked for."""

    scratch: int = 0
    scratch_in_use: int = 0
    kept: int = 0  # for later passes


@dataclass(frozen=True)
class Workspace:
    """One pass over at most `capacity` samples, a multiple of 64 and the stride of all planes.

    A pass begins by describing itself with `replace`. Such copies share `memory`.
    """

    spec: ModelSpec
    dtype: torch.dtype
    limits: Limits
    capacity: int
    keeps_activations: bool = False
    has_slopes: bool = False  # of the grids' features, which derivatives by the inputs need
    is_dual: bool = False  # a second-order pass; see dual.cuh
    features: Slot = SLOTS.kept
    tangents: Argument = NULL  # of the encoding, with an exponent for each sample
    tangent_exponents: Argument = NULL
    verdicts: Argument = NULL
    memory: Memory = field(default_factory=Memory)

    @property
    def storage_type(self) -> str:
        return CUDA_TYPES[self.dtype]

    @property
    def real_type(self) -> str:
        return "Dual" if self.is_dual else "float"

    @property
    def is_large(self) -> bool:
        """Whether a kernel that lives on its L1 cache loses by starting early."""
        return self.capacity > tuning.MAX_SAMPLES_TO_START_EARLY

    @property
    def n_feature_planes(self) -> int:
        return 2 * ceil_div(self.spec.n_grid_features, 2)

    @property
    def feature_bytes(self) -> int:
        return self.n_feature_planes * self.capacity * self.dtype.itemsize

    @property
    def slope_bytes(self) -> int:
        n_axes = max((len(grid.inputs) for grid in self.spec.grids), default=0)
        return self.has_slopes * 4 * n_axes * self.n_feature_planes * self.capacity

    @property
    def scratch_bytes(self) -> int:
        return self.memory.scratch

    @property
    def inputs(self) -> Struct:
        return dual_array(SLOTS.x, SLOTS.directions if self.is_dual else NULL)

    @property
    def upstream(self) -> Struct:
        return dual_array(SLOTS.upstream, SLOTS.value_upstream if self.is_dual else NULL)

    @property
    def results(self) -> Argument:
        """Where a backward pass stores the outputs, or in dual numbers their tangents."""
        results: Slot = SLOTS.output_tangents if self.is_dual else SLOTS.outputs
        return results

    @property
    def slopes(self) -> Argument:
        """They come last in what is kept, so that a pass finds them whatever lies before."""
        return SLOTS.end_of_kept + -self.slope_bytes if self.has_slopes else NULL

    @property
    def batch(self) -> Struct:
        """A `Batch`."""
        return dict(
            x=self.inputs,
            features=self.features,
            slopes=self.slopes,
            tangents=self.tangents,
            tangent_exponents=self.tangent_exponents,
            n_samples=SLOTS.n_samples,
            stride=self.capacity,
        )

    def allocate(self, n_bytes: int) -> Slot:
        memory, start = self.memory, self.memory.scratch_in_use
        memory.scratch_in_use += ceil_div(n_bytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        memory.scratch = max(memory.scratch, memory.scratch_in_use)
        return SCRATCH + start

    def keep(self, n_bytes: int) -> Slot:
        """The one block after the features that lasts from a forward to a backward pass."""
        self.memory.kept += n_bytes
        return self.features + self.feature_bytes

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """What is allocated within serves only the launches planned within."""
        in_use = self.memory.scratch_in_use
        yield
        self.memory.scratch_in_use = in_use

    def allocate_planes(self, n_planes: int) -> Slot:
        return self.allocate(4 * n_planes * self.capacity)

    def allocate_gradient_planes(self, n_planes: int) -> Struct:
        values = self.allocate_planes(n_planes)
        return dual_array(values, self.allocate_planes(n_planes) if self.is_dual else NULL)
