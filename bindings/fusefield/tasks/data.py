"""What a data file holds, in the file's own units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusefield.tasks.errors import counted

Array = NDArray[Any]

KINDS = ("image", "volume", "samples")
MAX_IMAGE_CHANNELS = 4
_VALUES_PER_SLAB = 2**22


@dataclass(frozen=True)
class Raster:
    """An upright image (height, width, channels) or a volume (depth, height, width, channels)."""

    values: Array
    suffix: str
    """Of a format that can hold a reconstruction of `values`."""
    icc_profile: bytes | None = None
    is_radiance: bool = False

    @property
    def kind(self) -> str:
        return "image" if self.values.ndim == 3 else "volume"

    @property
    def size(self) -> tuple[int, ...]:
        """Along x, y and z."""
        return self.values.shape[-2::-1]

    @property
    def n_inputs(self) -> int:
        return self.values.ndim - 1

    @property
    def n_outputs(self) -> int:
        return int(self.values.shape[-1])

    @property
    def arrays(self) -> dict[str, Array]:
        return {"values": self.values}

    def __str__(self) -> str:
        return (
            f"{'an' if self.kind == 'image' else 'a'} {self.kind} of {format_size(self.size)}"
            f" with {counted(self.n_outputs, 'channel')} of {self.values.dtype.name}"
        )


@dataclass(frozen=True)
class Samples:
    """Scattered `inputs` (samples, dimensions) and their `targets` (samples, channels)."""

    inputs: Array
    targets: Array
    kind = "samples"

    @property
    def n_inputs(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def n_outputs(self) -> int:
        return int(self.targets.shape[1])

    @property
    def arrays(self) -> dict[str, Array]:
        return {"inputs": self.inputs, "targets": self.targets}

    def __str__(self) -> str:
        return (
            f"{counted(len(self.inputs), 'sample')} with {counted(self.n_inputs, 'input')}"
            f" and {counted(self.n_outputs, 'target')}"
        )


Data = Raster | Samples


def format_size(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def slabs(array: Array) -> Iterator[Array]:
    """`array` as consecutive pieces (n, channels), so that no pass needs a copy of the whole."""
    step = max(1, _VALUES_PER_SLAB * len(array) // array.size)
    for start in range(0, len(array), step):
        yield np.ascontiguousarray(array[start : start + step]).reshape(-1, array.shape[-1])
