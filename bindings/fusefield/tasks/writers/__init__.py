"""Image and array files that are written as their rows arrive, so that size costs no memory."""

import math
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fusefield.base.atomic_file import replacing
from fusefield.tasks.data import MAX_IMAGE_CHANNELS, Array, Header
from fusefield.tasks.errors import TaskError
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.hole_map import HoleMap
from fusefield.tasks.readers.extras import import_openexr
from fusefield.tasks.readers.formats import suffix_of
from fusefield.tasks.readers.radiance import EXR_CHANNELS, EXR_WINDOWS
from fusefield.tasks.readers.tiff_holes import NO_DATA_TAG
from fusefield.tasks.writers.movies import write_gif, write_mp4
from fusefield.tasks.writers.nifti import write_nifti
from fusefield.tasks.writers.planes import gathered_planes, write_planes
from fusefield.tasks.writers.stacks import MAX_TIFF_BYTES, OME_TYPES, write_stack

PICTURE_SUFFIXES = (".png", ".exr")
MOVIE_SUFFIXES = (".mp4", ".gif")
SUFFIXES = (*PICTURE_SUFFIXES, ".tif", ".tiff", ".npy", ".nii", ".nii.gz", *MOVIE_SUFFIXES)
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_PNG_FILTER_SUB = 1


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` once it is whole."""
    try:
        with replacing(path) as draft:
            yield draft
    except OSError as error:
        raise TaskError(f"cannot write {path}: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    with writing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape", newline="")


def write_raster(
    path: Path,
    shape: tuple[int, ...],
    dtype: str,
    tiles: Iterable[Array],
    icc_profile: bytes | None = None,
    header: Header | None = None,
    holes: HoleMap | None = None,
    geometry: Geometry | None = None,
) -> None:
    """`shape` ends in the channels. `tiles` are (pixels, channels), in order and of whole rows.

    With `holes` the tiles are masked arrays. What they mask becomes transparent in PNG, is
    marked as it was in the data in TIFF, and is NaN elsewhere.
    """
    suffix, header = suffix_of(path), header or {}
    if suffix not in SUFFIXES:
        raise TaskError(f"cannot write {path}: its name must end in {', '.join(SUFFIXES)}")
    if suffix in PICTURE_SUFFIXES and (len(shape) != 3 or shape[-1] > MAX_IMAGE_CHANNELS):
        raise TaskError(
            f"cannot write {path}: {suffix} holds one picture of up to {MAX_IMAGE_CHANNELS}"
            f" channels, not an array of shape {shape}; use .npy or .tif"
        )
    if suffix in MOVIE_SUFFIXES and (len(shape) != 4 or shape[-1] > MAX_IMAGE_CHANNELS):
        raise TaskError(
            f"cannot write {path}: {suffix} holds frames of up to {MAX_IMAGE_CHANNELS} channels,"
            f" not an array of shape {shape}; use .npy or .tif"
        )
    if suffix != ".npy" and len(shape) < 3:
        raise TaskError(f"cannot write {path}: an array of shape {shape} needs a .npy file")
    geometry = geometry or Geometry("XYZT"[: len(shape) - 1])
    # Neither ImageJ nor OME can mark holes other than by NaN.
    is_marked = holes and (holes.no_data or holes.has_mask)
    is_stack = (geometry.affine or header.get("imagej") or header.get("ome")) and not is_marked
    with writing(path) as draft:
        if suffix == ".png":
            if holes:
                shape, tiles = (*shape[:-1], shape[-1] + shape[-1] % 2), _transparent(tiles)
            with draft.open("wb") as file:
                _write_png(file, shape, dtype, tiles, icc_profile, header)
        elif suffix in MOVIE_SUFFIXES:
            (write_mp4 if suffix == ".mp4" else write_gif)(draft, shape, tiles, geometry.seconds)
        elif suffix.startswith(".tif") and not (is_stack and dtype in OME_TYPES):
            _write_tiff(draft, shape, dtype, tiles, icc_profile, header, holes, geometry.axes)
        else:
            tiles = (np.ma.filled(tile, np.nan) for tile in tiles)
            if suffix == ".exr":
                _write_exr(draft, shape, tiles, header)
            elif suffix.startswith(".tif"):
                write_stack(draft, shape, dtype, tiles, icc_profile, header, geometry)
            elif suffix.startswith(".nii"):
                write_nifti(draft, shape, dtype, tiles, header, geometry, suffix == ".nii.gz")
            else:
                _write_npy(draft, shape, dtype, tiles, header)


def _write_npy(
    path: Path, shape: tuple[int, ...], dtype: str, tiles: Iterable[Array], header: Header
) -> None:
    *sides, n_channels = shape
    channels_first = header.get("channels_first", False)
    stored = (n_channels, *sides) if channels_first else _squeezed(shape)
    with path.open("wb") as file:
        layout = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": stored}
        np.lib.format.write_array_header_1_0(file, layout)
        if channels_first:
            write_planes(file, math.prod(sides), tiles)
        else:
            file.writelines(tile.tobytes() for tile in tiles)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:-1] if shape[-1] == 1 else shape


def _write_tiff(
    path: Path,
    shape: tuple[int, ...],
    dtype: str,
    tiles: Iterable[Array],
    icc_profile: bytes | None,
    header: Header,
    holes: HoleMap | None,
    coordinates: str,
) -> None:
    import tifffile

    *sides, n_channels = shape
    no_data, has_mask = (holes.no_data, holes.has_mask) if holes else (None, False)
    axes = coordinates[::-1] + "S" * (n_channels > 1)
    place = tifffile.imwrite(
        path,
        shape=_squeezed(shape),
        dtype=dtype,
        photometric=header.get("photometric", "rgb" if n_channels in (3, 4) else "minisblack"),
        extrasamples=header.get("extrasamples") or None,
        planarconfig="contig" if n_channels > 1 else None,
        metadata=None if has_mask else {"axes": axes},  # which would have to list the masks too
        iccprofile=icc_profile,
        extratags=[(NO_DATA_TAG, "s", 0, no_data, False)] if no_data else None,
        bigtiff=math.prod(shape) * (np.dtype(dtype).itemsize + has_mask / 8) > MAX_TIFF_BYTES,
        returnoffset=True,
    )
    assert place is not None
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        with path.open("r+b") as file:
            file.seek(place[0])
            for tile in tiles:
                file.write((_marked(tile, no_data) if holes else tile).tobytes())
                if has_mask:
                    scratch.write((~np.ma.getmaskarray(tile).all(axis=1)).tobytes())
        if has_mask:
            scratch.flush()
            is_shown = np.memmap(scratch, bool, "r", shape=tuple(sides))
            mask: dict[str, Any] = {"photometric": "mask", "subfiletype": 4, "metadata": None}
            tifffile.imwrite(path, is_shown, append=True, compression="zlib", **mask)


def _marked(tile: Array, no_data: str | None) -> Array:
    """A fitted value that happens to be the no-data value moves to the next one."""
    values, kind = np.ma.getdata(tile), tile.dtype.type
    is_float = tile.dtype.kind == "f"
    if no_data is None:
        return np.ma.filled(tile, np.nan if is_float else 0)
    mark = kind(no_data)
    if is_float:
        neighbour = np.nextafter(mark, kind(-np.inf if mark > 0 else np.inf))
    else:
        neighbour = mark - kind(1) if mark > 0 else mark + kind(1)
    return np.where(np.ma.getmaskarray(tile), mark, np.where(values == mark, neighbour, values))


def _write_exr(path: Path, shape: tuple[int, ...], tiles: Iterable[Array], header: Header) -> None:
    openexr = import_openexr()
    height, width, n_channels = shape
    floats, size = (tile.astype(np.float32) for tile in tiles), (n_channels, height, width)
    with gathered_planes(path, size, n_channels, np.dtype(np.float32), floats) as planes:
        names = header.get("channels", EXR_CHANNELS[n_channels])
        attributes = {"compression": openexr.ZIP_COMPRESSION, "type": openexr.scanlineimage}
        for name, value in header.items():
            if name in EXR_WINDOWS:
                attributes[name] = tuple(np.array(value, np.int32))
            elif name != "channels":
                attributes[name] = tuple(value) if isinstance(value, list) else value
        try:
            openexr.File(attributes, dict(zip(names, planes, strict=True))).write(str(path))
        except RuntimeError as error:
            raise OSError(str(error)) from error


def _transparent(tiles: Iterable[Array]) -> Iterator[Array]:
    """With an alpha channel, which is zero where a pixel is missing altogether."""
    for tile in tiles:
        values = np.ma.filled(tile, 0)
        if tile.shape[1] % 2:
            values = np.insert(values, tile.shape[1], np.iinfo(tile.dtype).max, axis=1)
        values[np.ma.getmaskarray(tile).all(axis=1), -1] = 0
        yield values


def _write_png(
    file: BinaryIO,
    shape: tuple[int, ...],
    dtype: str,
    tiles: Iterable[Array],
    icc_profile: bytes | None,
    header: Header,
) -> None:
    """Pillow writes neither in pieces nor 16-bit colour."""

    def chunk(name: bytes, body: bytes) -> None:
        file.write(struct.pack(">I", len(body)) + name + body)
        file.write(struct.pack(">I", zlib.crc32(name + body)))

    height, width, n_channels = shape
    stored = np.dtype(dtype).newbyteorder(">")
    depth, colour_type = 8 * stored.itemsize, _PNG_COLOUR_TYPES[n_channels]
    file.write(b"\x89PNG\r\n\x1a\n")
    chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    if icc_profile:
        chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(icc_profile))
    for name, body_in_hex in header.items():
        chunk(name.encode(), bytes.fromhex(body_in_hex))
    compressor, pixel_bytes = zlib.compressobj(3), n_channels * stored.itemsize
    for tile in tiles:
        rows = np.ascontiguousarray(tile, stored).view(np.uint8).reshape(-1, width * pixel_bytes)
        lines = np.insert(rows, 0, _PNG_FILTER_SUB, axis=1)
        lines[:, 1 + pixel_bytes :] -= rows[:, :-pixel_bytes]
        if body := compressor.compress(lines.tobytes()):
            chunk(b"IDAT", body)
    chunk(b"IDAT", compressor.flush())
    chunk(b"IEND", b"")
