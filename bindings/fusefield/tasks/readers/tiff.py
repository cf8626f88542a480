"""TIFF: pictures of any depth, and stacks of pages as volumes."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Raster
from fusefield.tasks.readers import pictures
from fusefield.tasks.readers.arrays import as_numbers

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_JPEG = 7
_PREMULTIPLIED = 1
_ICC_TAG = 34675


def read_tiff(file: BinaryIO, path: Path, kind: str | None) -> Raster:
    import tifffile

    with _refusing_damage(), tifffile.TiffFile(file, name=path.name) as tiff:
        if not tiff.series:
            raise EOFError("no page was found")
        page: Any = tiff.series[0].keyframe
        stack = [series for series in tiff.series if series.shape == tiff.series[0].shape]
        if len(stack) < len([s for s in tiff.series if not s.keyframe.is_reduced]):
            warnings.warn(
                f"{path} has pages of several sizes, and only those like the first are read",
                stacklevel=1,
            )
        is_one_page = len(stack) == 1 and stack[0].size == page.size and page.imagedepth == 1
        if is_one_page and page.index == 0 and _suits_pillow(page):
            file.seek(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* frames, and only the first")
                return pictures.read_picture(file, path)

        parts = [_to_slices(series.asarray(), series.axes) for series in stack]
        slices = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if len(slices) > 1 and kind == "image":
            pictures.warn_about_frames(path, len(slices))
        values = slices[0] if kind == "image" or (len(slices) == 1 and not kind) else slices
        values = _as_shown(values, page, is_measured=tiff.is_imagej)
        values = pictures.upright(values, page.tags.valueof(pictures.ORIENTATION_TAG))
        icc_profile = None if page.photometric == _CMYK else page.tags.valueof(_ICC_TAG)
        return Raster(values, pictures.suffix_for(values), icc_profile)


def _suits_pillow(page: Any) -> bool:
    """Pillow knows more ways to store 8-bit colour, and starts faster than tifffile's codecs."""
    usual_channels = {_WHITE_IS_ZERO: 1, _GREY: 1}.get(page.photometric, 4)
    is_unsigned = page.dtype is not None and page.dtype.name in ("bool", "uint8")
    return bool(is_unsigned and page.samplesperpixel <= usual_channels)


def _to_slices(values: Array, axes: str) -> Array:
    """(slices, height, width, channels), from axes that tifffile names by letter."""
    channels = [i for i, name in enumerate(axes) if name in "CS"]
    plane = [axes.index(name) for name in "YX" if name in axes]
    stacked = [i for i in range(values.ndim) if i not in channels + plane]
    if len(plane) < 2 or sum(values.shape[i] > 1 for i in stacked) > 1:
        raise ValueError(
            f"it has the axes {axes} of lengths {values.shape}, but must be an image or one stack"
            " of images"
        )
    n_channels = int(np.prod([values.shape[i] for i in channels]))
    height, width = (values.shape[i] for i in plane)
    return values.transpose(stacked + plane + channels).reshape(-1, height, width, n_channels)


def _as_shown(values: Array, page: Any, is_measured: bool) -> Array:
    """Grey or RGB. A microscope's colour table is only a way to show its measurements."""
    photometric, bits = page.photometric, page.bitspersample
    if photometric == _PALETTE and not is_measured:
        table = page.colormap.T
        colours: Array = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        return np.take(colours, values[..., 0], axis=0)
    values = as_numbers(values, "pixels")
    white = np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 1
    if pictures.has_levels(values) and bits in range(2, 8 * values.itemsize):
        top = 2**bits - 1
        if values.ndim == 3:  # a picture of 12 bits would be nearly black in 16
            values = _rounded_like(values * np.float32(white / top), values)
        else:
            white = top
    if photometric == _WHITE_IS_ZERO and values.dtype.kind == "u":
        values[..., 0] = white - values[..., 0]
    elif photometric == _CMYK:
        paper = (white - values[..., 3:4]) / np.float32(white)
        colours = _rounded_like((white - values[..., :3]) * paper, values)
        return np.concatenate([colours, values[..., 4:]], axis=-1)
    elif photometric not in (_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE) and not (
        photometric == _YCBCR and page.compression == _JPEG  # which decodes to RGB
    ):
        name = getattr(photometric, "name", photometric)
        raise ValueError(f"its {name} pixels are not supported; save it as RGB")
    if tuple(page.extrasamples) == (_PREMULTIPLIED,) and pictures.has_levels(values):
        gain = np.float32(white) / np.maximum(values[..., -1:], 1)
        values[..., :-1] = _rounded_like(np.minimum(values[..., :-1] * gain, white), values)
    return values


def _rounded_like(values: Array, original: Array) -> Array:
    return (values if original.dtype.kind == "f" else values.round()).astype(original.dtype)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """tifffile only logs that a stack breaks off, and returns the pages before that."""
    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        message = record.getMessage().rpartition("> ")[2]
        if any(sign in message for sign in ("invalid page offset", "corrupted", "missing")):
            complaints.append(message)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
    if complaints:
        raise EOFError(complaints[0])
