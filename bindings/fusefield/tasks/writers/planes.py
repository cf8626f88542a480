"""Tiles of pixels, for formats that store one whole channel after another."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Array


def write_planes(file: BinaryIO, n_pixels: int, tiles: Iterable[Array]) -> None:
    start = file.tell()
    for tile in tiles:
        for channel, values in enumerate(tile.T):
            file.seek(start + channel * n_pixels * tile.itemsize)
            file.write(values.tobytes())
        start += len(tile) * tile.itemsize
    file.flush()


@contextmanager
def gathered_planes(
    beside: Path,
    shape: tuple[int, ...],
    n_channels: int,
    dtype: np.dtype[Any],
    tiles: Iterable[Array],
) -> Iterator[Array]:
    """For libraries that take a whole array. It lies in a file that the system can page."""
    with tempfile.TemporaryFile(dir=beside.parent) as scratch:
        write_planes(scratch, math.prod(shape) // n_channels, tiles)
        yield np.memmap(scratch, dtype, "r+", shape=shape)
