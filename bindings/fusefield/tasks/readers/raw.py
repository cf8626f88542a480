"""Values without a header, whose shape and type the user gives."""

import io
import math
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Raster, format_size
from fusefield.tasks.readers import limits

TYPES = (
    *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")),
    *("float16", "float32", "float64"),
)
BYTE_ORDERS = ("little", "big")


@dataclass(frozen=True)
class RawLayout:
    shape: tuple[int, ...]
    """Along x, which changes fastest, and then y, z and time."""
    dtype: str
    channels: int = 1
    byte_order: str = "little"
    offset: int = 0


def read_raw(file: BinaryIO, layout: RawLayout) -> Raster:
    dtype = np.dtype(layout.dtype).newbyteorder("<" if layout.byte_order == "little" else ">")
    shape = (*layout.shape[::-1], layout.channels)
    n_values, n_stored = math.prod(shape), limits.length_of(file) - layout.offset
    if n_stored != (n_bytes := n_values * dtype.itemsize):
        hint = "check the shape and the type"
        if n_stored > 0 and n_stored % n_values == 0:
            hint = f"that would suit {8 * n_stored // n_values} bits for each value"
        elif n_stored > n_bytes:
            hint += (
                f", or skip a header with --set data.offset={layout.offset + n_stored - n_bytes}"
            )
        raise ValueError(
            f"{format_size(layout.shape)} cells of {layout.dtype} take {n_bytes:,} bytes, but it"
            f" has {max(n_stored, 0):,}; {hint}"
        )
    values: Array
    if isinstance(file, io.BytesIO):
        values = np.frombuffer(file.getvalue(), dtype, offset=layout.offset).reshape(shape)
    else:  # mapped, so that a volume may be larger than memory
        values = np.asarray(np.memmap(file, dtype, "r", layout.offset, shape))
    return Raster(values, ".npy")
