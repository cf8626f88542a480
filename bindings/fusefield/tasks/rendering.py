"""A saved field, evaluated at any size or crop, or at given points."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from fusefield.modules import Module
from fusefield.tasks import lattice
from fusefield.tasks.data import MAX_AXES, Array, format_size
from fusefield.tasks.domain import Domain, Scale
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.exporting.fields import domain_of
from fusefield.tasks.exporting.files import load_model
from fusefield.tasks.messages import tell
from fusefield.tasks.readers import read_points
from fusefield.tasks.readers.formats import MESH_SUFFIXES, suffix_of
from fusefield.tasks.readers.radiance import EXR_WINDOWS
from fusefield.tasks.writers import MOVIE_SUFFIXES, PICTURE_SUFFIXES, SUFFIXES, write_raster

MAX_SIDE = 2**20
_DEFAULT_SIDE = {1: 1024, 2: 512, 3: 128}
_SAME_FORMAT = {".tiff": ".tif", ".nii": ".nii.gz"}

Crop = Sequence[tuple[float | None, float | None]]
Tile = tuple[torch.Tensor, Array | None]
"""Points of the unit cube, and the same in the data's pixels if it has holes."""


class SavedField:
    def __init__(self, checkpoint: Path, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        model = load_model(checkpoint, device)
        assert isinstance(model, Module)  # radiance fields have a renderer of their own
        self.model = model
        self.n_inputs, self.n_outputs = model.n_input_dims, model.n_output_dims
        self.domain, self._predict = domain_of(checkpoint, model), lattice.predictor_of(model)

    def render(self, out: Path, size: Sequence[int] | None, crop: Crop | None) -> str:
        """Returns a description of what it wrote."""
        if self.n_inputs not in _DEFAULT_SIDE and not self.domain.size:
            raise TaskError(
                f"{self.checkpoint} has {self.n_inputs} inputs, too many for a picture or a volume;"
                " evaluate it at --points"
            )
        whole = self.domain.coordinates
        low, high = cropped(crop, whole.low, whole.high, self.domain.axes)
        suffix = suffix_of(out)
        if suffix not in SUFFIXES:
            known = ", ".join((*SUFFIXES, *MESH_SUFFIXES))
            raise TaskError(f"cannot write {out}: its name must end in {known}")
        n_kept = 2 if suffix in PICTURE_SUFFIXES else 3 if suffix in MOVIE_SUFFIXES else MAX_AXES
        size = self._size(size, high - low, n_kept)
        corner, far_corner = (self._to_unit(each) for each in (low, high))
        domain = self._domain_for(suffix, not crop and size == self.domain.size)
        # One slice is a picture, and one slice of each volume a video.
        flat = [axis for axis in reversed(range(self.n_inputs)) if size[axis] == 1]
        flat = flat[: max(self.n_inputs - n_kept, 0)]
        kept = [axis for axis in range(self.n_inputs) if axis not in flat]
        axes, shape = kept + flat, (*(size[axis] for axis in reversed(kept)), self.n_outputs)
        geometry = domain.geometry and domain.geometry.resampled(
            low.tolist(), ((high - low) / size).tolist()
        )

        def points() -> Iterator[Tile]:
            sides, back = [size[axis] for axis in axes], np.argsort(axes).tolist()
            for rows in lattice.tiles(sides, self.device, "Rendering"):
                within = lattice.row_centres(rows, sides)[:, back]
                unit = torch.lerp(corner, far_corner, within)
                yield unit.float(), unit.cpu().numpy() * domain.size if domain.holes else None

        is_bounded = domain.size is not None or domain.dtype != self.domain.dtype
        tiles = self._values(points(), domain, lattice.clamped if is_bounded else lambda v: v)
        notes = domain.icc_profile, domain.header, domain.holes, geometry
        write_raster(out, shape, domain.dtype, tiles, *notes)
        return f"{format_size(size)} with {counted(self.n_outputs, 'channel')} of {domain.dtype}"

    def evaluate(self, out: Path, points_file: Path) -> str:
        points = read_points(points_file, self.domain.names[: self.n_inputs])
        if points.shape[1] != self.n_inputs:
            raise TaskError(
                f"{points_file} has points of {counted(points.shape[1], 'coordinate')},"
                f" but the field takes {self.n_inputs}"
            )
        if out.suffix.lower() != ".npy":
            raise TaskError(f"cannot write {out}: values at points need a .npy file")
        step = lattice.POINTS_PER_TILE[self.device.type]
        parts = (points[start : start + step] for start in range(0, len(points), step))
        domain = self.domain.in_floats()
        unit = ((torch.from_numpy(domain.coordinates.normalise(part)), part) for part in parts)
        tiles = self._values(unit, domain, lattice.clamped if domain.size else lambda v: v)
        write_raster(out, (len(points), self.n_outputs), domain.dtype, tiles, holes=domain.holes)
        return f"{counted(len(points), 'point')} with {counted(self.n_outputs, 'value')} each"

    def _values(
        self,
        points: Iterator[Tile],
        domain: Domain,
        limit: Callable[[torch.Tensor], torch.Tensor],
    ) -> Iterator[Array]:
        if domain.holes and domain.holes.stride > 1:
            tell(
                f"the data's holes were too ragged for {self.checkpoint} to keep each; only whole"
                f" blocks of {domain.holes.stride} pixels a side are marked, and the field fills"
                " the others"
            )
        for tile, pixels in points:
            unit = limit(self._predict(tile.to(self.device))).cpu().numpy()
            if not np.isfinite(unit).all():
                raise TaskError(f"the field in {self.checkpoint} gives values that are not finite")
            values = domain.restore(unit)
            if domain.holes and pixels is not None:
                values = np.ma.array(
                    values, mask=domain.holes.at(pixels) | np.zeros_like(unit, bool)
                )
            yield values

    def _size(self, given: Sequence[int] | None, extent: Array, n_kept: int) -> tuple[int, ...]:
        if given and len(given) == self.n_inputs:
            return tuple(given)
        if given and len(given) != 1:
            raise TaskError(
                f"--size has {len(given)} numbers, but needs {self.n_inputs}, or one for the"
                " longest side"
            )
        if self.domain.size is None:  # scattered inputs need not share a unit
            extent = extent / np.maximum(self._whole_extent(), np.finfo(np.float64).tiny)
            given = given or [_DEFAULT_SIDE[self.n_inputs]]
        else:  # an enlarged slice stays one slice
            thin = sorted(np.flatnonzero(extent <= 1), key=lambda axis: (extent[axis], -axis))
            extent[thin[: max(self.n_inputs - n_kept, 0)]] = 0
        in_space = extent[: len(self.domain.axes.removesuffix("T"))]
        zoom = given[0] / in_space.max() if given and in_space.any() else 1
        lengths = [*(in_space * zoom), *extent[len(in_space) :]]
        return tuple(max(1, round(length)) for length in lengths)

    def _whole_extent(self) -> Array:
        return np.subtract(self.domain.coordinates.high, self.domain.coordinates.low)

    def _to_unit(self, corner: Array) -> torch.Tensor:
        extent = self._whole_extent()
        unit = (corner - self.domain.coordinates.low) / np.where(extent, extent, math.inf)
        return torch.from_numpy(unit).to(self.device)

    def _domain_for(self, suffix: str, is_like_the_data: bool) -> Domain:
        domain = self.domain
        header = domain.header if _SAME_FORMAT.get(suffix, suffix) == domain.suffix else {}
        if not is_like_the_data:  # the data's windows count its own pixels
            header = {name: value for name, value in header.items() if name not in EXR_WINDOWS}
        domain = replace(domain, header=header)
        # PNG and videos have only levels, so they show other values from the lowest to the highest.
        levels = ("uint8",) if suffix in MOVIE_SUFFIXES else ("uint8", "uint16")
        if suffix in (".png", *MOVIE_SUFFIXES) and domain.dtype not in levels:
            return replace(domain, values=Scale.up_to((255,) * self.n_outputs), dtype="uint8")
        needs_nan = domain.holes and suffix in (".npy", ".exr", ".nii", ".nii.gz")
        return domain.in_floats() if needs_nan and np.dtype(domain.dtype).kind != "f" else domain


def cropped(
    crop: Crop | None, lowest: ArrayLike, highest: ArrayLike, axes: str
) -> tuple[Array, Array]:
    """A box within those corners, in the data's own coordinates."""
    low, high = np.array(lowest), np.array(highest)
    if crop is None:
        return low, high
    if len(crop) != len(low):
        raise TaskError(
            f"--crop has {counted(len(crop), 'range')}, but the field has"
            f" {counted(len(low), 'input')}"
        )
    for axis, (start, end) in enumerate(crop):
        start, end = low[axis] if start is None else start, high[axis] if end is None else end
        # A stored bound may be the float32 nearest to the number that the user knows.
        slack = 1e-6 * (high[axis] - low[axis])
        if not low[axis] - slack <= start <= end <= high[axis] + slack:
            raise TaskError(
                f"--crop has {start:.10g}:{end:.10g} for {axes[axis].lower()}, but"
                f" must rise within {low[axis]:.10g}:{high[axis]:.10g}"
            )
        low[axis], high[axis] = start, end
    return low, high


def check_free(out: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    for path in inputs:
        # The real path is where writing ends up, also from a name such as absent/../points.npy.
        with suppress(OSError):
            if path.samefile(os.path.realpath(out)):
                raise TaskError(f"the input {path} would be overwritten; choose another --out")
    if os.path.lexists(out) and not overwrite:
        raise TaskError(f"{out} exists; replace it with --overwrite, or choose another --out")
