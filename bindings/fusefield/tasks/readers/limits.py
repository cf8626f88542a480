"""The sizes that a file may declare. A reader asks before it decodes anything."""

import io
import math
from collections.abc import Sequence
from typing import BinaryIO

from fusefield.base.system import memory_bytes
from fusefield.tasks.data import MAX_IMAGE_CHANNELS, format_size

MAX_PIXELS = 2**30
# A stack or table beyond the limit is believed if its file is large too.
_MAX_COMPRESSION = 256
MAX_FRAME_PIXELS = 2**33
MAX_TEXT_BYTES = 2**32
MAX_MESH_BYTES, MAX_MESH_ELEMENTS = 2**31, 2**25


def check_picture(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width}x{height} pixels, and the limit is {MAX_PIXELS:,}")


def check_array(n_stored: int, size: Sequence[int], n_channels: int, itemsize: int) -> None:
    """`n_stored` is the length of the file."""
    n_cells = math.prod(size)
    n_bytes = n_cells * n_channels * itemsize
    declared = f"it declares {format_size((*size, n_channels))} values"
    is_large = n_cells > MAX_PIXELS or n_cells * n_channels > MAX_PIXELS * MAX_IMAGE_CHANNELS
    if is_large and n_bytes > _MAX_COMPRESSION * n_stored:
        raise ValueError(
            f"{declared} in only {n_stored:,} bytes, and the limit is {MAX_PIXELS:,} pixels or"
            f" rows of {MAX_IMAGE_CHANNELS} channels for a file that is compressed more than"
            f" {_MAX_COMPRESSION} times"
        )
    _check_memory(declared, n_bytes)


def check_frames(size: Sequence[int], n_frames: int, n_channels: int, itemsize: int) -> None:
    """For formats in which a small file may well hold much, as a video does."""
    n_pixels = math.prod(size) * n_frames
    declared = f"it declares {format_size((*size, n_frames, n_channels))} values"
    if n_pixels > MAX_FRAME_PIXELS:
        raise ValueError(f"{declared}, and the limit is {MAX_FRAME_PIXELS:,} pixels in all")
    _check_memory(declared, n_pixels * n_channels * itemsize)


def check_text(file: BinaryIO) -> None:
    n_stored = length_of(file)
    if n_stored > MAX_TEXT_BYTES:
        raise ValueError(
            f"it has {n_stored:,} bytes, and the limit for a table of text is {MAX_TEXT_BYTES:,};"
            " save it as .npy"
        )


def check_mesh_file(file: BinaryIO) -> None:
    if (n_stored := length_of(file)) > MAX_MESH_BYTES:
        raise ValueError(
            f"it has {n_stored:,} bytes, and the limit for a mesh is {MAX_MESH_BYTES:,}"
        )


def check_mesh(n_elements: int) -> None:
    if n_elements > MAX_MESH_ELEMENTS:
        raise ValueError(
            f"it declares {n_elements:,} faces or points, and the limit is {MAX_MESH_ELEMENTS:,}"
        )


def _check_memory(declared: str, n_bytes: int) -> None:
    if n_bytes > memory_bytes():
        raise ValueError(
            f"{declared}, whose {n_bytes:,} bytes do not fit in memory; a .npy file would be"
            " mapped instead of loaded"
        )


def length_of(file: BinaryIO) -> int:
    place = file.tell()
    length = file.seek(0, io.SEEK_END)
    file.seek(place)
    return length
