"""What all planners of one pass share: the slots, the sizes and the scratch memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fusefield.cuda.launch import CUDA_TYPES, NULL, Argument, Limits, Slot, ceil_div
from fusefield.specs.model import ModelSpec

# The values of every model plan, in this order. A plan ignores those it does not need.
SCRATCH, X, N_SAMPLES, PARAMS = map(Slot, range(4))
ROWS = Slot(4)  # outputs of a forward pass; upstream gradients or targets of a backward pass
FEATURES, SEED, INPUT_GRADIENT, PDF, N_BATCH_SAMPLES, LOSS = map(Slot, range(5, 11))
FIRST_SINK_SLOT = 11
STEP_STATUS = INPUT_GRADIENT  # in a training step
# Outside one. The last follows the two slots of a stored gradient.
END_OF_KEPT, DIRECTIONS, TANGENT_ROWS, RESULT_ROWS = PDF, N_BATCH_SAMPLES, LOSS, Slot(13)

_SCRATCH_ALIGNMENT = 512

DualArray = tuple[Argument, Argument]  # values, and their tangents in a second-order pass


@dataclass(frozen=True)
class Sink:
    """A type from gradient_sinks.cuh, and its arguments."""

    type: str
    arguments: Argument


@dataclass
class Workspace:
    """One pass over at most `capacity` samples, a multiple of 64 and the stride of all planes."""

    spec: ModelSpec
    dtype: torch.dtype
    limits: Limits
    capacity: int
    features: Slot = FEATURES
    keeps_activations: bool = False
    has_slopes: bool = False  # of the grids' features, which derivatives by the inputs need
    is_dual: bool = False  # a second-order pass; see dual.cuh
    tangents: tuple[Argument, Argument] = NULL, NULL
    verdicts: Argument = NULL
    kept_bytes: int = 0
    scratch_bytes: int = 0
    _in_use: int = 0

    @property
    def storage_type(self) -> str:
        return CUDA_TYPES[self.dtype]

    @property
    def real_type(self) -> str:
        return "Dual" if self.is_dual else "float"

    @property
    def is_large(self) -> bool:
        """Whether a kernel that lives on its L1 cache loses by starting early."""
        return self.capacity > 2**15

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
    def inputs(self) -> Argument:
        return X, DIRECTIONS if self.is_dual else NULL

    @property
    def slopes(self) -> Argument:
        """They come last in what is kept, so that a pass finds them whatever lies before."""
        return END_OF_KEPT + -self.slope_bytes if self.has_slopes else NULL

    @property
    def batch(self) -> Argument:
        """A `Batch`."""
        return self.inputs, self.features, self.slopes, *self.tangents, N_SAMPLES, self.capacity

    def allocate(self, n_bytes: int) -> Slot:
        start = self._in_use
        self._in_use += ceil_div(n_bytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, self._in_use)
        return SCRATCH + start

    def keep(self, n_bytes: int) -> Slot:
        """The one block after the features that lasts from a forward to a backward pass."""
        self.kept_bytes = n_bytes
        return FEATURES + self.feature_bytes

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """What is allocated within serves only the launches planned within."""
        in_use = self._in_use
        yield
        self._in_use = in_use

    def allocate_planes(self, n_planes: int) -> Slot:
        return self.allocate(4 * n_planes * self.capacity)

    def allocate_gradient_planes(self, n_planes: int) -> DualArray:
        values = self.allocate_planes(n_planes)
        return values, self.allocate_planes(n_planes) if self.is_dual else NULL
