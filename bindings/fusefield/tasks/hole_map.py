"""Where a raster's holes are, in a form that is small enough for a checkpoint."""

from __future__ import annotations

import base64
import functools
import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusefield.tasks.data import Array, Holes, Raster, slab_slices

_MAX_STORED_BYTES = 2**22  # as text, two thirds of what a checkpoint takes
_MAX_BITS = 2**33


@dataclass(frozen=True)
class HoleMap:
    """A bit for each block of `stride` pixels a side, set if all of the block is missing.

    The stride is 1, unless the holes are too many and too ragged for that.
    """

    shape: tuple[int, ...]
    """Of the blocks, in the order of the values. One channel stands for all if they agree."""
    stride: int
    bits: str
    no_data: str | None
    """As the file declared it. JSON has no number for some."""
    has_mask: bool

    @staticmethod
    def of(raster: Raster, holes: Holes) -> HoleMap:
        n_channels, stride = 1 if holes.are_whole_pixels else raster.n_outputs, 1
        while True:
            shape = (*(-(-side // stride) for side in raster.values.shape[:-1]), n_channels)
            if math.prod(shape) <= _MAX_BITS and (bits := _compressed(raster, n_channels, stride)):
                break
            stride *= 2
        no_data, mask = holes.marks.no_data, holes.marks.mask
        text = None if no_data is None else str(no_data)
        return HoleMap(shape, stride, base64.b64encode(bits).decode(), text, mask is not None)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> HoleMap:
        return replace(HoleMap(**stored), shape=tuple(stored["shape"]))

    def at(self, points: Array) -> Array:
        """Whether (points, channels) are missing, for points (x, y, z) in pixels."""
        *sides, n_channels = self.shape
        blocks = np.clip(points[:, ::-1] // self.stride, 0, np.subtract(sides, 1)).astype(np.int64)
        within = np.ravel_multi_index(tuple(blocks.T[1:]), sides[1:])
        bit = within[:, None] * n_channels + np.arange(n_channels)
        found: Array = (self._packed[blocks[:, :1], bit // 8] >> (7 - bit % 8)) & 1 == 1
        return found

    @functools.cached_property
    def _packed(self) -> Array:
        n_bytes = self.shape[0] * -(-math.prod(self.shape[1:]) // 8)
        packed = zlib.decompressobj().decompress(base64.b64decode(self.bits), n_bytes)
        return np.frombuffer(packed, np.uint8).reshape(self.shape[0], -1)


def _compressed(raster: Raster, n_channels: int, stride: int) -> bytes | None:
    """None if it is too large."""
    compressor, stored = zlib.compressobj(), bytearray()
    for rows in slab_slices(raster.values, multiple=stride):
        blocks = raster.missing_at(rows)[..., :n_channels]
        for axis in range(raster.n_inputs) if stride > 1 else ():
            blocks = np.logical_and.reduceat(blocks, range(0, blocks.shape[axis], stride), axis)
        packed = np.packbits(blocks.reshape(len(blocks), -1), axis=1)
        stored += compressor.compress(packed.tobytes())
        if len(stored) > _MAX_STORED_BYTES:
            return None
    stored += compressor.flush()
    return bytes(stored) if len(stored) <= _MAX_STORED_BYTES else None
