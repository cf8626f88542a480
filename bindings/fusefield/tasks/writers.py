"""Image and array files that are written as their rows arrive, so that size costs no memory."""

import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fusefield.atomic_file import replacing
from fusefield.tasks.data import MAX_IMAGE_CHANNELS, Array
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers.radiance import EXR_CHANNELS, import_openexr

PICTURE_SUFFIXES = (".png", ".exr")
SUFFIXES = (*PICTURE_SUFFIXES, ".tif", ".tiff", ".npy")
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
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_raster(
    path: Path,
    shape: tuple[int, ...],
    dtype: str,
    tiles: Iterable[Array],
    icc_profile: bytes | None = None,
) -> None:
    """`shape` ends in the channels. `tiles` are (pixels, channels), in order and of whole rows."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise TaskError(f"cannot write {path}: its name must end in {', '.join(SUFFIXES)}")
    if suffix in PICTURE_SUFFIXES and (len(shape) != 3 or shape[-1] > MAX_IMAGE_CHANNELS):
        raise TaskError(
            f"cannot write {path}: {suffix} holds one picture of up to {MAX_IMAGE_CHANNELS}"
            f" channels, not an array of shape {shape}; use .npy or .tif"
        )
    if suffix.startswith(".tif") and len(shape) < 3:
        raise TaskError(f"cannot write {path}: an array of shape {shape} needs a .npy file")
    with writing(path) as draft:
        if suffix == ".png":
            with draft.open("wb") as file:
                _write_png(file, shape, dtype, tiles, icc_profile)
        elif suffix == ".exr":
            _write_exr(draft, shape, tiles)
        else:
            stored = shape[:-1] if shape[-1] == 1 else shape
            if suffix == ".npy":
                offset = _begin_npy(draft, stored, dtype)
            else:
                offset = _begin_tiff(draft, stored, shape[-1], dtype, icc_profile)
            with draft.open("r+b") as file:
                file.seek(offset)
                file.writelines(tile.tobytes() for tile in tiles)


def _begin_npy(path: Path, shape: tuple[int, ...], dtype: str) -> int:
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        return file.tell()


def _begin_tiff(
    path: Path, shape: tuple[int, ...], n_channels: int, dtype: str, icc_profile: bytes | None
) -> int:
    import tifffile

    place = tifffile.imwrite(
        path,
        shape=shape,
        dtype=dtype,
        photometric="rgb" if n_channels in (3, 4) else "minisblack",
        planarconfig="contig" if n_channels > 1 else None,
        metadata={"axes": ("ZYXS" if n_channels > 1 else "ZYX")[-len(shape) :]},
        iccprofile=icc_profile,
        returnoffset=True,
    )
    assert place is not None
    return place[0]


def _write_exr(path: Path, shape: tuple[int, ...], tiles: Iterable[Array]) -> None:
    openexr = import_openexr()
    height, width, n_channels = shape
    # The library takes whole channels, so they are gathered in a file that the system can page.
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        planes = np.memmap(scratch, np.float32, "w+", shape=(n_channels, height * width))
        start = 0
        for tile in tiles:
            planes[:, start : start + len(tile)] = tile.T
            start += len(tile)
        channels = dict(
            zip(EXR_CHANNELS[n_channels], planes.reshape(-1, height, width), strict=True)
        )
        header = {"compression": openexr.ZIP_COMPRESSION, "type": openexr.scanlineimage}
        try:
            openexr.File(header, channels).write(str(path))
        except RuntimeError as error:
            raise OSError(str(error)) from error


def _write_png(
    file: BinaryIO,
    shape: tuple[int, ...],
    dtype: str,
    tiles: Iterable[Array],
    icc_profile: bytes | None,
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
    compressor, pixel_bytes = zlib.compressobj(3), n_channels * stored.itemsize
    for tile in tiles:
        rows = np.ascontiguousarray(tile, stored).view(np.uint8).reshape(-1, width * pixel_bytes)
        lines = np.insert(rows, 0, _PNG_FILTER_SUB, axis=1)
        lines[:, 1 + pixel_bytes :] -= rows[:, :-pixel_bytes]
        if body := compressor.compress(lines.tobytes()):
            chunk(b"IDAT", body)
    chunk(b"IDAT", compressor.flush())
    chunk(b"IEND", b"")
