"""TIFF: pictures of any depth, and stacks of pages as volumes."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Marks, Raster
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.readers import limits, pictures, tiff_colours, tiff_geometry, tiff_holes
from fusefield.tasks.readers.extras import explaining_missing_codecs
from fusefield.tasks.readers.tiff_colours import GREY, LAB, NOT_ALPHA, WHITE_IS_ZERO

Part = Any
"""One page, or a series of pages whose axes the file's description names."""

_WEBP = 50001


def read_tiff(file: BinaryIO, path: Path, kind: str | None) -> Raster:
    import tifffile

    with (
        explaining_missing_codecs(),
        _refusing_damage(),
        tifffile.TiffFile(file, name=path.name) as tiff,
    ):
        parts = _stack(tiff, path)
        page = parts[0].keyframe
        layouts = [_layout(part) for part in parts]
        n_slices, (_, height, width, n_channels) = sum(each[0] for each in layouts), layouts[0]
        depths = _stack_lengths(parts[0])
        stack = (-1, depths[-1]) if len(depths) > 1 else (-1,)
        if n_slices > 1 and kind == "image":
            warnings.warn(f"{path} has {n_slices} pages, and only the first is read", stacklevel=1)
        is_image = kind == "image" or (n_slices == 1 and not kind)
        limits.check_picture(width, height)
        for each in (part.keyframe for part in parts):
            limits.check_picture(each.tilewidth, each.tilelength * each.tiledepth)
        itemsize = max(part.dtype.itemsize for part in parts)
        limits.check_array(limits.length_of(file), (width, height, n_slices), n_channels, itemsize)

        orientation = page.tags.valueof(pictures.ORIENTATION_TAG)

        def shaped(slices: Array) -> Array:
            return slices[0] if is_image else slices.reshape(*stack, *slices.shape[1:])

        def arranged(slices: Array) -> Array:
            return pictures.upright(shaped(slices), orientation)

        no_data = tiff_holes.no_data_of(page, path)
        values = None
        if is_image and n_slices == 1 and _suits_pillow(parts[0]):
            # What Pillow cannot decode, tifffile may, and else it names the cause.
            with suppress(OSError, ValueError, SyntaxError):
                values = pictures.first_frame(file)
        if values is None:
            values = arranged(_shown(parts[:1] if is_image else parts, no_data, is_image))
        masks = [
            tiff_holes.mask_of(tiff, path, _pages_of(parts), (n_slices, height, width)),
            _hidden_by_colour(parts, no_data),
        ]
        hidden = [arranged(each[..., None]) for each in masks if each is not None]
        marks = Marks(
            _shown_no_data(page, no_data, is_image), np.any(hidden, 0) if hidden else None
        )
        return _raster(values, page, marks, tiff_geometry.geometry_of(tiff, parts[0], values.ndim))


def _raster(values: Array, page: Any, marks: Marks, geometry: Geometry | None) -> Raster:
    header, profile = tiff_colours.header_of(page, values), tiff_colours.profile_of(page)
    if geometry and (page.parent.is_ome or page.parent.is_imagej):
        header["ome" if page.parent.is_ome else "imagej"] = True
    raster = Raster(values, ".tif", profile, header=header, marks=marks, geometry=geometry)
    # PNG would take the last of two or four channels for alpha.
    has_false_alpha = values.shape[-1] % 2 == 0 and header.get("extrasamples", [])[-1:] == [
        NOT_ALPHA
    ]
    if raster.holes or geometry or has_false_alpha or pictures.suffix_for(values) == ".tif":
        return raster
    return Raster(values, ".png", profile)


def _stack(tiff: Any, path: Path) -> list[Part]:
    """Those like the first, in the file's order. Masks, overviews and thumbnails are not data."""
    parts: list[Part] = []
    for series in tiff.series:
        # tifffile groups pages by how they are stored, which says nothing about their order.
        is_described = series.kind not in ("generic", "uniform")
        parts += [series] if is_described else [page.aspage() for page in series.pages]
    parts = [part for part in parts if not tiff_holes.is_mask(part.keyframe)]
    parts = [part for part in parts if not part.keyframe.is_reduced] or parts
    if not parts:
        raise EOFError("no page was found")
    parts.sort(key=lambda part: part.keyframe.treeindex)

    def form(part: Part) -> tuple[object, ...]:
        return part.shape, part.keyframe.photometric == tiff_colours.PALETTE

    stack = [part for part in parts if form(part) == form(parts[0])]
    if len(stack) < len(parts):
        warnings.warn(
            f"{path} has pages of several sizes or kinds, and only those like the first are read",
            stacklevel=1,
        )
    for page in (part.keyframe for part in stack):
        if page.dtype is None:
            raise ValueError(
                f"its pixels of {page.bitspersample} bits in the sample format"
                f" {page.sampleformat} are not supported"
            )
    return stack


def _pages_of(parts: Sequence[Part]) -> list[Any]:
    from tifffile import TiffPageSeries

    return [
        page for part in parts for page in (part if isinstance(part, TiffPageSeries) else [part])
    ]


def _suits_pillow(part: Part) -> bool:
    """Pillow knows more ways to store 8-bit colour, and starts faster than tifffile's codecs."""
    page = part.keyframe
    usual_channels = {WHITE_IS_ZERO: 1, GREY: 1}.get(page.photometric, 4)
    return bool(
        part.size == page.size
        and page.treeindex == (0,)
        and page.dtype.name in ("bool", "uint8")
        and page.samplesperpixel <= usual_channels
        and page.photometric != LAB  # which it converts through a coarse table
        and page.compression != _WEBP  # which its wheels lack, and say so on stderr
        and all(page.databytecounts)  # it would make up the tiles that a sparse file leaves out
        and NOT_ALPHA not in page.extrasamples  # which Pillow would drop
    )


def _axis_groups(part: Part) -> tuple[list[int], ...]:
    """Those of the slices, rows, columns and channels. tifffile names them by letter."""
    rows, columns, channels = (
        [i for i, name in enumerate(part.axes) if name in names] for names in ("Y", "X", "CS")
    )
    stacked = [i for i in range(len(part.shape)) if i not in rows + columns + channels]
    if not (rows and columns) or sum(part.shape[i] > 1 for i in stacked) > 2:
        raise ValueError(
            f"it has the axes {part.axes} of lengths {part.shape}, but may have only two beside"
            " its rows, columns and channels"
        )
    stacked.sort(key=lambda i: part.axes[i] != "T")
    return stacked, rows, columns, channels


def _stack_lengths(part: Part) -> list[int]:
    return [part.shape[i] for i in _axis_groups(part)[0] if part.shape[i] > 1]


def _layout(part: Part) -> tuple[int, ...]:
    return tuple(math.prod(part.shape[i] for i in group) for group in _axis_groups(part))


def _stored(part: Part, no_data: float | None) -> Array:
    """(slices, height, width, channels)."""
    if no_data is not None:  # fills the tiles that a sparse file leaves out
        with np.errstate(over="ignore"):
            part.keyframe.nodata = part.dtype.type(no_data)
    order = [axis for group in _axis_groups(part) for axis in group]
    values = np.asarray(part.asarray()).reshape(part.shape)
    tiff_holes.restore_lerc_nans(values, _pages_of([part]))
    return values.transpose(order).reshape(_layout(part))


def _shown(parts: Sequence[Part], no_data: float | None, is_image: bool) -> Array:
    shown = (tiff_colours.as_shown(_stored(p, no_data), p.keyframe, is_image) for p in parts)
    first = next(shown)
    if len(parts) == 1:
        return first
    stack = np.empty((len(parts), *first.shape), first.dtype)  # joining would take twice the memory
    stack[0] = first
    for i, slices in enumerate(shown, start=1):
        stack = stack.astype(np.promote_types(stack.dtype, slices.dtype), copy=False)
        stack[i] = slices
    return stack.reshape(-1, *first.shape[1:])


def _shown_no_data(page: Any, no_data: float | None, is_image: bool) -> float | None:
    if no_data is None or not tiff_colours.keeps_values_apart(page):
        return None
    if page.dtype.kind == "f":
        return no_data
    return int(tiff_colours.as_shown(np.array([no_data], page.dtype), page, is_image)[0])


def _hidden_by_colour(parts: Sequence[Part], no_data: float | None) -> Array | None:
    """A mask, for what no single shown value can stand for, such as an entry of a palette."""
    page = parts[0].keyframe
    colour = tiff_holes.no_data_colour_of(page)
    if colour is None and no_data is not None and not tiff_colours.keeps_values_apart(page):
        colour = [no_data]
    if colour is None:
        return None
    wanted = np.array(colour, page.dtype if page.dtype.kind == "f" else None)
    return np.concatenate([(_stored(part, no_data) == wanted).all(axis=-1) for part in parts])


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """tifffile only logs that a stack breaks off, and returns the pages before that."""
    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        message = record.getMessage().rpartition("> ")[2]
        if "shaped series metadata" in message:  # another program has added a mask or an overview
            return False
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
