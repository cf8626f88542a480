"""Describes a matrix to Hopper's tensor memory accelerator."""

from __future__ import annotations

import torch

from fusefield.cuda.launch import NULL, Argument, Int64, Slot

ROW_BYTES = 128  # of a box, which is swizzled in shared memory

# From the driver's CUtensorMapDataType: unsigned integers by their size, and TF32.
_PLAIN_TYPES = {1: 0, 2: 1, 4: 2}
_TF32 = 11


def tensor_map(
    address: Slot,
    dtype: torch.dtype,
    n_rows: Slot | Int64,
    n_columns: int,
    box_rows: int,
    stride: int = 0,  # of rows, if they are not dense
    rounds_to_tf32: bool = False,
) -> Argument:
    """A `MatrixBoxes` of src/native/tensor_map.h, for rows that start on 16 bytes."""
    size = dtype.itemsize
    kind = _TF32 if rounds_to_tf32 and dtype is torch.float32 else _PLAIN_TYPES[size]
    shape = Int64(n_columns), n_rows, Int64((stride or n_columns) * size)
    return (address, *shape, ROW_BYTES // size, box_rows, kind, *[NULL] * 10)
