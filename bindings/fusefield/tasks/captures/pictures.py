"""The picture and the mask of a frame, and all pictures of a set in one array."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fusefield.radiance import Cameras, Views
from fusefield.radiance.views import to_srgb
from fusefield.tasks.captures.transforms import Size, has_same_shape
from fusefield.tasks.data import Array, Raster
from fusefield.tasks.readers import read_data
from fusefield.tasks.readers.colours import has_levels, white_of
from fusefield.tasks.readers.pictures import ORIENTATION_TAG, upright
from fusefield.tasks.readers.tiff_colours import NOT_ALPHA, PREMULTIPLIED

_UNDOING = {6: 8, 8: 6}  # other orientations undo themselves
_MAX_DISPLAY_VALUE = 1.5


@dataclass(frozen=True)
class Picture:
    values: Array
    """(height, width, channels): grey or RGB, and perhaps alpha, not multiplied by that."""
    is_known: Array | None
    is_linear: bool

    @property
    def size(self) -> Size:
        return self.values.shape[1], self.values.shape[0]

    @property
    def has_alpha(self) -> bool:
        return self.values.shape[-1] in (2, 4)

    def masked(self, is_known: Array) -> Picture:
        if not has_same_shape(self.size, (is_known.shape[1], is_known.shape[0])):
            sizes = *is_known.shape[::-1], *self.size
            raise ValueError("its mask is {}x{}, but its picture {}x{}".format(*sizes))
        is_known = _all_within(is_known, self.size)
        return replace(
            self, is_known=is_known if self.is_known is None else is_known & self.is_known
        )

    def shrunk(self, size: Size) -> Picture:
        if size == self.size:
            return self
        values = self.values.astype(np.float32)
        if self.has_alpha:  # the colour of a transparent pixel must not bleed into others
            values[..., :-1] *= values[..., -1:]
        values = _averaged(values, size)
        values = _unmultiplied(values, 1) if self.has_alpha else values
        is_known = None if self.is_known is None else _all_within(self.is_known, size)
        return replace(self, values=_as_type_of(self.values, values), is_known=is_known)


def read_frame_picture(path: Path, declared: Size | None) -> Picture:
    raster = read_data(path, "image")
    assert isinstance(raster, Raster)
    values, is_known = raster.values, None
    if raster.holes:
        is_known = np.asarray(~raster.missing_at(...).any(axis=-1))
        values = np.where(is_known[..., None], values, 0).astype(values.dtype)
    extra = raster.header.get("extrasamples", [])[-1:]
    if values.shape[-1] > 4 or not (has_levels(values) or values.dtype.kind == "f"):
        raise ValueError(
            f"it holds {raster}, but a view needs grey or RGB in 8 or 16 bits or floats"
        )
    if values.shape[-1] in (2, 4) and extra == [NOT_ALPHA]:
        values = values[..., :-1]
    elif values.shape[-1] in (2, 4) and (raster.is_radiance or extra == [PREMULTIPLIED]):
        values = _as_type_of(values, _unmultiplied(values.astype(np.float32), white_of(values)))
    if values.dtype.kind == "f" and not raster.is_radiance and values.max() > _MAX_DISPLAY_VALUE:
        raise ValueError(
            f"its floats reach {values.max():g}, so it is unclear what white is; scale them to 1,"
            " or save radiance as EXR"
        )
    # Poses are found on the pixels as they are stored, whichever way up a viewer shows them.
    turn = _orientation(path)
    stored = upright(values, _UNDOING.get(turn, turn))
    if declared and not has_same_shape(declared, (stored.shape[1], stored.shape[0])):
        return Picture(values, is_known, raster.is_radiance)
    if is_known is not None:
        is_known = upright(is_known[..., None], _UNDOING.get(turn, turn))[..., 0]
    return Picture(stored, is_known, raster.is_radiance)


def read_mask(path: Path, declared: Size | None) -> Array:
    """Where it is neither black nor transparent."""
    mask = read_frame_picture(path, declared)
    colours = mask.values[..., :-1] if mask.has_alpha else mask.values
    # Above JPEG's noise, and yet below the 1 of a mask that has only zeros and ones.
    is_lit: Array = colours.max(axis=-1) > colours.max() / 16
    return is_lit & (mask.values[..., -1] > 0) if mask.has_alpha else is_lit


def gathered(pictures: list[Picture], cameras: Cameras, names: Sequence[str]) -> Views:
    """Empties `pictures` as it goes, so that none is in memory twice."""
    kinds = {(each.values.dtype.name, each.is_linear) for each in pictures}
    dtype, is_linear = next(iter(kinds)) if len(kinds) == 1 else ("float32", False)
    n_colours = 3 if any(each.values.shape[-1] >= 3 for each in pictures) else 1
    has_alpha = any(each.has_alpha for each in pictures)
    has_masks = any(each.is_known is not None for each in pictures)
    end = int(cameras.sizes.prod(1).sum())
    pixels = np.empty((end, n_colours + has_alpha), dtype)
    is_known = np.ones(end, bool) if has_masks else None
    while pictures:
        picture = pictures.pop()
        values = picture.values.reshape(-1, picture.values.shape[-1])
        n_own = values.shape[1] - picture.has_alpha
        if len(kinds) > 1:
            values = values.astype(np.float32) / white_of(values)
            if picture.is_linear:
                values[:, :n_own] = to_srgb(torch.from_numpy(values[:, :n_own])).numpy()
        rows, end = slice(end - len(values), end), end - len(values)
        pixels[rows, :n_colours] = values[:, :n_own]
        pixels[rows, n_colours:] = values[:, n_own:] if picture.has_alpha else white_of(pixels)
        if is_known is not None and picture.is_known is not None:
            is_known[rows] = picture.is_known.ravel()
    stored = torch.from_numpy(pixels.view(np.int16) if dtype == "uint16" else pixels)
    known = None if is_known is None else torch.from_numpy(is_known)
    return Views(cameras, names, stored, known, is_linear)


def _orientation(path: Path) -> int:
    from PIL import Image

    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        turn = image.getexif().get(ORIENTATION_TAG)
        return turn if isinstance(turn, int) else 1
    return 1


def _unmultiplied(values: Array, white: float) -> Array:
    alpha = values[..., -1:] / white
    values[..., :-1] /= np.where(alpha > 0, alpha, 1)
    return values


def _as_type_of(original: Array, values: Array) -> Array:
    if has_levels(original):
        return values.round().clip(0, white_of(original)).astype(original.dtype)
    most = np.finfo(original.dtype).max
    return values.clip(-most, most).astype(original.dtype)


def _averaged(values: Array, size: Size) -> Array:
    """Each new pixel is the mean of the area that it covers."""
    result = torch.from_numpy(values)
    for axis, n in enumerate(size[::-1]):
        result = _averaged_along(result.movedim(axis, 0), n).movedim(0, axis)
    return result.numpy()


def _averaged_along(values: Tensor, n: int) -> Tensor:
    edges = torch.linspace(0, len(values), n + 1, dtype=torch.float64)[:, None]
    covered = (edges - torch.arange(len(values))).clamp(0, 1)
    weights = (covered.diff(dim=0) * (n / len(values))).float()
    return (weights @ values.flatten(1)).view(n, *values.shape[1:])


def _all_within(is_known: Array, size: Size) -> Array:
    if is_known.shape == size[::-1]:
        return is_known
    hidden = torch.from_numpy(~is_known).float()[None, None]
    found: Array = (interpolate(hidden, size[::-1], mode="area")[0, 0] == 0).numpy()
    return found
