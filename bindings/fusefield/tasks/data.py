"""What a data file holds, in the file's own units.

A hole is a value that the file does not have: a NaN, its declared no-data value, or one that
its mask hides. It may be in some of a pixel's channels only.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusefield.tasks.errors import counted
from fusefield.tasks.geometry import Geometry

Array = NDArray[Any]
Header = dict[str, Any]
"""What a format says about its values beside them, such as gamma, in JSON's types."""

MAX_IMAGE_CHANNELS = 4
MAX_AXES = 4
_VALUES_PER_SLAB = 2**22
_HUGE_NO_DATA = 1e30


@dataclass(frozen=True)
class Marks:
    """How a file marks its holes, apart from NaN."""

    no_data: float | None = None
    mask: Array | None = None
    """True at hidden pixels, in the shape of the values but with one channel."""

    def find(self, values: Array, index: Any) -> Array:
        """Which of `values[index]` are holes."""
        part = values[index]
        found: Array = np.isnan(part)
        if self.no_data is not None:
            found |= _is_no_data(part, self.no_data)
        if self.mask is not None:
            found |= self.mask[index]
        return found


@dataclass(frozen=True)
class Holes:
    marks: Marks
    n_values: int
    are_whole_pixels: bool
    include_nan: bool


@dataclass(frozen=True)
class Raster:
    """An upright image (height, width, channels), with axes of time and depth before, if any."""

    values: Array
    suffix: str
    """Of a format that can hold a reconstruction of `values`."""
    icc_profile: bytes | None = None
    is_radiance: bool = False
    header: Header = field(default_factory=dict)
    """For the format of `suffix`."""
    marks: Marks = Marks()
    geometry: Geometry | None = None
    is_video: bool = False
    files: Sequence[Path] = ()
    """All that was read, if that is more than one file."""

    @property
    def kind(self) -> str:
        return {2: "image", 3: "video" if self.is_video else "volume", 4: "series"}[self.n_inputs]

    @property
    def shows_light(self) -> bool:
        """Whether it is made of pictures to be looked at, and not of measurements."""
        return self.kind in ("image", "video") and (
            self.suffix != ".nii.gz" or "rgb" in self.header
        )

    @property
    def size(self) -> tuple[int, ...]:
        """Along x, y, z and time."""
        return self.values.shape[-2::-1]

    @property
    def n_inputs(self) -> int:
        return self.values.ndim - 1

    @property
    def n_outputs(self) -> int:
        return int(self.values.shape[-1])

    @property
    def arrays(self) -> dict[str, Array]:
        mask = self.marks.mask
        return {"values": self.values} | ({"mask": mask} if self.holes and mask is not None else {})

    @functools.cached_property
    def holes(self) -> Holes | None:
        return _survey(self.values, self.marks)

    def missing_at(self, index: Any) -> Array:
        return self.marks.find(self.values, index)

    def values_at(self, index: Any) -> Array:
        """With NaN in the holes. `index` leaves the channels alone."""
        part: Array = self.values[index]
        return _with_nan(part, self.missing_at(index)) if self.holes else part

    @property
    def values_with_nan(self) -> Array:
        """In floats, whether or not there are holes."""
        return _with_nan(self.values, self.missing_at(...))

    def value_slabs(self) -> Iterator[Array]:
        """Consecutive pieces (n, channels), with NaN in the holes."""
        for rows in slab_slices(self.values):
            yield _as_rows(self.values_at(rows))

    def __str__(self) -> str:
        return (
            f"{'an' if self.kind == 'image' else 'a'} {self.kind} of {format_size(self.size)}"
            f" with {counted(self.n_outputs, 'channel')} of {self.values.dtype.name}"
            + _describe(self.holes, self.values)
        )


@dataclass(frozen=True)
class Samples:
    """Scattered `inputs` (samples, dimensions) and their `targets` (samples, channels)."""

    inputs: Array
    targets: Array
    names: Sequence[str] = ()
    """Of a table's columns: the inputs, and then the targets."""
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

    @functools.cached_property
    def holes(self) -> Holes | None:
        return _survey(self.targets, Marks())

    def has_target(self, rows: slice) -> Array:
        return np.asarray(~np.isnan(self.targets[rows]).all(axis=1))

    def value_slabs(self) -> Iterator[Array]:
        """The targets in consecutive pieces."""
        for slab in slabs(self.targets):
            yield _with_nan(slab, np.isnan(slab)) if self.holes else slab

    def __str__(self) -> str:
        inputs, targets = (
            f" ({', '.join(names)})" if names else ""
            for names in (self.names[: self.n_inputs], self.names[self.n_inputs :])
        )
        return (
            f"{counted(len(self.inputs), 'sample')} with {counted(self.n_inputs, 'input')}{inputs}"
            f" and {counted(self.n_outputs, 'target')}{targets}"
            + _describe(self.holes, self.targets)
        )


@dataclass(frozen=True)
class Surface:
    """Vertices in float64, with either triangles or a normal each."""

    vertices: Array
    is_z_up: bool
    """By the habit of its format. Otherwise y is."""
    faces: Array | None = None
    normals: Array | None = None
    kind = "surface"
    n_inputs = 3
    n_outputs = 1

    @property
    def arrays(self) -> dict[str, Array]:
        named = {"vertices": self.vertices, "faces": self.faces, "normals": self.normals}
        return {name: array for name, array in named.items() if array is not None}

    @functools.cached_property
    def box(self) -> Array:
        """The lowest and the highest corner. A vertex of no face does not count."""
        used = self.vertices if self.faces is None else self.vertices[np.unique(self.faces)]
        return np.array([used.min(axis=0), used.max(axis=0)])

    @property
    def size(self) -> float:
        """The longest side of that."""
        return float((self.box[1] - self.box[0]).max())

    def __str__(self) -> str:
        if self.faces is None:
            return f"{counted(len(self.vertices), 'point')} with normals"
        return f"a mesh of {counted(len(self.faces), 'triangle')}"


Values = Raster | Samples
Data = Values | Surface


def format_size(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def slab_slices(array: Array, multiple: int = 1) -> Iterator[slice]:
    """Consecutive pieces of the first axis, so that no pass needs a copy of the whole."""
    step = multiple * max(1, _VALUES_PER_SLAB * len(array) // (array.size * multiple))
    return (slice(start, start + step) for start in range(0, len(array), step))


def slabs(array: Array) -> Iterator[Array]:
    """Those pieces as (n, channels)."""
    return (_as_rows(array[rows]) for rows in slab_slices(array))


def _as_rows(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1, array.shape[-1])


def _with_nan(values: Array, missing: Array) -> Array:
    """Also quiets signalling NaNs, which would warn in arithmetic."""
    floats = np.full(values.shape, np.nan, np.promote_types(values.dtype, np.float32))
    with np.errstate(invalid="ignore"):
        np.copyto(floats, values, where=~missing)
    return floats


def _is_no_data(values: Array, no_data: float) -> Array:
    found: Array
    if values.dtype.kind == "f" and abs(no_data) >= _HUGE_NO_DATA:
        # Programs round the end of a type's range when they write it as text, as in -3.40282e+38.
        bound = 0.999 * min(abs(no_data), float(np.finfo(values.dtype).max))
        found = values >= bound if no_data > 0 else values <= -bound
    else:
        found = values == values.dtype.type(no_data)
    return found


def _survey(values: Array, marks: Marks) -> Holes | None:
    if values.dtype.kind != "f" and marks.no_data is None and marks.mask is None:
        return None
    n_values, n_pixels, include_nan = 0, 0, False
    for rows in slab_slices(values):
        missing = marks.find(values, rows)
        if missing.any():
            n_values += int(np.count_nonzero(missing))
            n_pixels += int(np.count_nonzero(missing.all(axis=-1)))
            include_nan = include_nan or bool(np.isnan(values[rows]).any())
    are_whole_pixels = n_values == n_pixels * values.shape[-1]
    return Holes(marks, n_values, are_whole_pixels, include_nan) if n_values else None


def _describe(holes: Holes | None, values: Array) -> str:
    if holes is None:
        return ""
    no_data, mask = holes.marks.no_data, holes.marks.mask
    causes = {
        f"the no-data value {no_data}": no_data is not None and not np.isnan(no_data),
        "masked": mask is not None,
        "NaN": holes.include_nan,
    }
    return (
        f"; missing, and left out: {holes.n_values:,} of {counted(values.size, 'value')}"
        f" ({' or '.join(cause for cause, applies in causes.items() if applies)})"
    )
