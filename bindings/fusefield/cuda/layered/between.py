"""Launches of src/kernels/layer_*.cu, which work between a network's matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusefield.cuda.launch import CUDA_TYPES, NULL, Int64, Launch, Slot, Struct, ceil_div, template
from fusefield.cuda.layered.gemm import TILE_HEIGHT, Rows, padded
from fusefield.cuda.layered.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.network import NetworkSpec

MAX_COLUMN_SHARES = 64
THREADS = 256
_MANY_THREADS = 1024
_SCALE_BYTES = 8


class Block(NamedTuple):
    """Part of a float32 matrix, such as one within the parameters or their gradient."""

    offset: int  # in bytes
    n_rows: int
    n_columns: int
    stride: int

    @property
    def padded_shape(self) -> tuple[int, int]:
        return padded(self.n_rows), padded(self.n_columns)


class Layer(NamedTuple):
    own: Block  # the columns for the layer before
    skip: Block | None  # those for the encoded inputs
    biases: Block | None

    @property
    def padded_shape(self) -> tuple[int, int]:
        n_rows, n_columns = self.own.padded_shape
        return n_rows, n_columns + (self.skip.n_columns if self.skip else 0)


class Scaled(NamedTuple):
    """Values and their `Scale` of gemm/scale.cuh, which is NULL for plain ones."""

    rows: Rows
    scale: Slot | Int64 = NULL


def layers_of(network: NetworkSpec) -> list[Layer]:
    layers, offset, bias_offset = [], 0, 4 * network.n_weights
    for i, (n_rows, stride) in enumerate(network.matrices):
        n_own = stride - network.n_inputs * (i in network.skip_connections)
        own = Block(offset, n_rows, n_own, stride)
        skip = Block(offset + 4 * n_own, n_rows, stride - n_own, stride) if stride > n_own else None
        biases = Block(bias_offset, 1, n_rows, n_rows) if network.bias else None
        layers.append(Layer(own, skip, biases))
        offset, bias_offset = offset + 4 * n_rows * stride, bias_offset + 4 * n_rows
    return layers


def add_splits(
    shares: Slot, n_splits: int, gradient: Slot, adds: Slot | Int64, block: Block
) -> Launch:
    """Each share has the block's padded shape."""
    sizes = block.n_rows, Int64(block.n_rows), block.n_columns, block.stride, block.padded_shape
    return _add(shares, n_splits, gradient + block.offset, adds, *sizes)


def add_rows(work: Workspace, rows: Slot, to: Slot, width: int) -> Launch:
    sizes = work.capacity, SLOTS.n_samples, width, width, (work.capacity, width)
    return _add(rows, 1, to, Int64(1), *sizes)


def _add(
    shares: Slot,
    n_splits: int,
    target: Slot,
    adds: Slot | Int64,
    max_rows: int,
    n_rows: Slot | Int64,
    n_columns: int,
    stride: int,
    share_shape: tuple[int, int],
) -> Launch:
    arguments: Struct = dict(shares=shares, gradient=target, adds_to_gradient=adds, n_rows=n_rows)
    arguments |= dict(n_columns=n_columns, stride=stride, n_padded_rows=share_shape[0])
    arguments |= dict(n_padded_columns=share_shape[1], n_splits=n_splits)
    n_blocks = ceil_div(max_rows * n_columns, THREADS)
    return Launch("layer_weights", "AddSplits", (n_blocks, 1), THREADS, arguments)


def sum_columns(
    work: Workspace,
    values: Scaled,
    rows_per_tile: int | None,
    shares: Slot,
    gradient: Slot,
    adds: Slot | Int64,
    biases: Block,
) -> list[Launch]:
    """With `rows_per_tile`, `values` are the float32 column sums of a product's epilogue."""
    address, width = values.rows
    tile = (TILE_HEIGHT, rows_per_tile) if rows_per_tile else (1, 1)
    n_rows, across = ceil_div(work.capacity, tile[0]) * tile[1], ceil_div(width, 64)
    enough = ceil_div(2 * work.limits.n_multiprocessors, across)
    n_shares = min(enough, ceil_div(n_rows, 256), MAX_COLUMN_SHARES)
    kernel = template("SumColumns", "float" if rows_per_tile else work.storage_type)
    arguments = dict(values=address, scale=values.scale, shares=shares, n_samples=SLOTS.n_samples)
    arguments |= dict(n_columns=width, samples_per_tile=tile[0], rows_per_tile=tile[1])
    sizes = 1, Int64(1), biases.n_columns, 0, (1, width)
    return [
        Launch(
            "layer_rows", kernel, (across, n_shares), _MANY_THREADS, arguments, 16 * _MANY_THREADS
        ),
        _add(shares, n_shares, gradient + biases.offset, adds, *sizes),
    ]


def copy_rows(
    work: Workspace, source: Scaled, width: int, target: Scaled, other: Slot | Int64 = NULL
) -> Launch:
    """Scaled values go to the scale that they and those with the `other` scale have in common."""
    arguments: Struct = {"from": source.rows.address, "to": target.rows.address}
    arguments |= dict(own=source.scale, other=other, common=target.scale, n_samples=SLOTS.n_samples)
    arguments |= dict(n_columns=width, from_stride=source.rows.stride, to_stride=target.rows.stride)
    return Launch(
        "layer_rows",
        template("CopyRows", work.storage_type),
        (ceil_div(work.capacity * width * work.dtype.itemsize // 16, THREADS), 1),
        THREADS,
        arguments,
    )


def to_scaled(
    work: Workspace,
    values: Slot,
    dtype: torch.dtype,
    width: int,
    n_spare_scales: int,
    activation: str = "NoneActivation",
    sums: Slot | Int64 = NULL,
) -> tuple[list[Launch], Scaled, Iterator[Slot]]:
    """Dense `values`, times the activation's slopes at `sums`, as a product's padded operand.

    The spare scales are cleared for later products to fill.
    """
    stride, n_scales = padded(width), 1 + n_spare_scales
    rows = work.allocate(work.capacity * stride * work.dtype.itemsize)
    scales = work.allocate(_SCALE_BYTES * n_scales)
    n_threads = work.capacity * stride // 8
    n_blocks = min(ceil_div(n_threads, _MANY_THREADS), 2 * work.limits.n_multiprocessors)
    kernel = template("LayerHead", work.storage_type, CUDA_TYPES[dtype], activation)
    arguments: Struct = dict(upstream=values, sums=sums, deltas=rows)
    arguments |= dict(largest_of_block=work.allocate(4 * n_blocks), scales=scales)
    arguments |= dict(n_samples=SLOTS.n_samples, n_outputs=width, n_padded_outputs=stride)
    launches = [
        Launch(
            "layer_head",
            kernel,
            (n_blocks, 1),
            _MANY_THREADS,
            dict(arguments, n_scales=n_scales, stores=stores),
            4 * _MANY_THREADS // 32,
        )
        for stores in (0, 1)
    ]
    spare = (scales + _SCALE_BYTES * i for i in range(1, n_scales))
    return launches, Scaled(Rows(rows, stride), scales), spare
