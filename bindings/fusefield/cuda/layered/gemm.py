"""Launches of the matrix products in src/kernels/gemm_*.cu.

The widths and strides of operands are multiples of `PADDING`. A bare `Slot` is a dense matrix.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fusefield.cuda.launch import (
    CUDA_TYPES,
    NULL,
    Int64,
    Launch,
    Limits,
    Slot,
    Struct,
    ceil_div,
    template,
)
from fusefield.cuda.layered.tensor_map import ROW_BYTES, tensor_map

PADDING = 16
TILE_HEIGHT = 128

Unit = Literal["wgmma", "mma", "fma"]
WIDTHS: dict[Unit, tuple[int, ...]] = {
    "wgmma": (64, 128, 192, 256),
    "mma": (64, 128),
    "fma": (64, 128, 192, 256),
}
_ROW_GROUPS: dict[Unit, int] = {"wgmma": 8, "mma": 2, "fma": 4}  # the `n_groups` of fragments
_TILE_OVERHEAD = 48  # what a tile costs beyond its width, in columns
_MIN_SAMPLES_PER_SPLIT = 256
_MAX_STAGES = 8
_MAX_WIDTH_OF_TWO_BLOCKS = 128  # that share the registers of a multiprocessor
_BOXES = 2
# Their tensor cores take six products in bfloat16 far sooner than their threads take one.
_SPLITS_FLOAT32 = (80, 90)

ELEMENT_TYPES = {**CUDA_TYPES, torch.int8: "int8", torch.float8_e4m3fn: "float8"}
# As in the names of CuTe's atoms: the type of sums, then that of both operands.
_ATOM_TYPES = {
    torch.float16: "F32F16F16",
    torch.bfloat16: "F32BF16BF16",
    torch.float32: "F32TF32TF32",
    torch.int8: "S32S8S8",
    torch.float8_e4m3fn: "F32E4M3E4M3",
}
_TURING_ATOMS = {
    torch.float16: "SM75_16x8x8_F32F16F16F32_TN",
    torch.int8: "SM75_8x8x16_S32S8S8S32_TN",
}


class Epilogue(NamedTuple):
    """A type from gemm/epilogues.cuh, its arguments, and what it writes."""

    type: str
    arguments: Struct
    dtype: torch.dtype


class Rows(NamedTuple):
    """A matrix whose rows start `stride` elements apart."""

    address: Slot
    stride: int


class _Problem(NamedTuple):
    a: Rows
    b: Rows
    c: Rows
    n_samples: Slot
    n_neurons: int
    n: int
    n_splits: int
    max_m: int
    row_lengths: tuple[int, int]  # of a and b
    transposed: bool
    epilogue: Epilogue


def _with_stride(matrix: Slot | Rows, width: int) -> Rows:
    return matrix if isinstance(matrix, Rows) else Rows(matrix, width)


def padded(width: int) -> int:
    return ceil_div(width, PADDING) * PADDING


@dataclass(frozen=True)
class Gemm:
    """Products of matrices of `dtype` that have `n_samples` rows, and at most `capacity`."""

    dtype: torch.dtype
    tf32: bool  # whether float32 may be rounded for the tensor cores
    limits: Limits
    n_samples: Slot
    capacity: int

    @property
    def transposes_weights(self) -> bool:
        return self._unit == "fma"

    @property
    def column_sums_per_tile(self) -> int:
        """The number of rows that an epilogue of `by_weights` sums a tile's rows into."""
        return _ROW_GROUPS[self._unit]

    def by_weights(
        self,
        rows: Slot | Rows,
        weights: Slot,
        results: Slot | Rows,
        n: int,
        k: int,
        epilogue: Epilogue,
    ) -> Launch:
        """results [samples, n] = rows [samples, k] times the transpose of weights [n, k].

        `n` may be any number. If `transposes_weights`, weights is [k, padded(n)] instead.
        """
        b = Rows(weights, padded(n) if self.transposes_weights else k)
        sizes = self.n_samples, k, n, 1, self.capacity, (k, k)
        a, c = _with_stride(rows, k), _with_stride(results, n)
        return self._launch(_Problem(a, b, c, *sizes, False, epilogue))

    def over_samples(
        self, left: Slot, right: Slot | Rows, shares: Slot, m: int, n: int, epilogue: Epilogue
    ) -> Launch:
        """shares [n_splits, m, n] sum to left [samples, m] transposed by right [samples, n]."""
        sizes = self.n_samples, m, n, self.n_splits(m, n), m, (m, n)
        a, b, c = Rows(left, m), _with_stride(right, n), Rows(shares, n)
        return self._launch(_Problem(a, b, c, *sizes, True, epilogue))

    def n_splits(self, m: int, n: int) -> int:
        """As many as keep the GPU busy in one wave."""
        unit = self._unit
        width = _tile_width(unit, n)
        n_blocks = self.limits.n_multiprocessors
        if unit != "wgmma" and width <= _MAX_WIDTH_OF_TWO_BLOCKS:
            n_blocks = self.limits.resident_blocks(math.prod(self._ring(unit, width, True)), 2)
        n_tiles = ceil_div(m, TILE_HEIGHT) * ceil_div(n, width)
        return max(1, min(n_blocks // n_tiles, self.capacity // _MIN_SAMPLES_PER_SPLIT))

    def n_tile_elements(self, n: int) -> int:
        """The number of sums in all tiles of `by_weights`, those beyond the edges included."""
        width = _tile_width(self._unit, n)
        return ceil_div(self.capacity, TILE_HEIGHT) * TILE_HEIGHT * ceil_div(n, width) * width

    @property
    def _is_true_float32(self) -> bool:
        return self.dtype is torch.float32 and not (self.tf32 and self.limits.arch >= 80)

    @property
    def _unit(self) -> Unit:
        if self._is_true_float32:
            return "mma" if self.limits.arch in _SPLITS_FLOAT32 else "fma"
        return "wgmma" if self.limits.arch == 90 else "mma"

    def _launch(self, problem: _Problem) -> Launch:
        unit = self._unit
        width = _tile_width(unit, problem.n)
        n_tiles = ceil_div(problem.max_m, TILE_HEIGHT) * ceil_div(problem.n, width)
        n_tiles *= problem.n_splits
        if unit == "wgmma":
            return self._on_hopper(problem, width, n_tiles)
        return self._anywhere(problem, unit, width, n_tiles)

    def _on_hopper(self, problem: _Problem, width: int, n_tiles: int) -> Launch:
        size, epilogue = self.dtype.itemsize, problem.epilogue
        atom = f"gmma::MMA_64x{width}x{32 // size}_{_ATOM_TYPES[self.dtype]}_SS"
        major = "gmma::Major::MN" if problem.transposed else "gmma::Major::K"
        if size == 2:
            atom = template(atom, major, major)
        else:
            atom += "_TN" if self.dtype is torch.int8 else "_TN<>"

        shapes: list[tuple[Slot | Int64, int]]
        if problem.transposed:
            shapes = [(problem.n_samples, ROW_BYTES // size)] * 2
        else:
            shapes = [(problem.n_samples, TILE_HEIGHT), (Int64(problem.n), width)]
        maps = [
            tensor_map(
                address, self.dtype, n_rows, n_columns, box_rows, stride, rounds_to_tf32=True
            )
            for (address, stride), n_columns, (n_rows, box_rows) in zip(
                (problem.a, problem.b), problem.row_lengths, shapes, strict=True
            )
        ]
        store = "elements" if problem.n % 2 else "pairs"
        row_bytes, tile_bytes = (n * epilogue.dtype.itemsize for n in (problem.n, width))
        if not (problem.transposed or row_bytes % 16 or tile_bytes % ROW_BYTES):
            store = "boxes"
            address, stride = problem.c
            maps.append(
                tensor_map(address, epilogue.dtype, problem.n_samples, problem.n, 16, stride)
            )

        stage_bytes = (TILE_HEIGHT + width) * ROW_BYTES + 24
        other_bytes = 1024 + _BOXES * TILE_HEIGHT * ROW_BYTES
        stages = min((self.limits.shared_bytes - other_bytes) // stage_bytes, _MAX_STAGES)
        layout = width, problem.transposed, stages, f"Store::{store}", _BOXES
        c_boxes = maps[2] if store == "boxes" else (NULL,) * 16
        arguments = dict(a=maps[0], b=maps[1], c_boxes=c_boxes, **_common_arguments(problem))
        return Launch(
            "gemm_hopper",
            template("HopperGemm", ELEMENT_TYPES[self.dtype], atom, *layout, epilogue.type),
            (min(n_tiles, self.limits.n_multiprocessors), 1),
            384,
            arguments,
            other_bytes + stages * stage_bytes,
            n_tensor_maps=len(maps),
        )

    def _anywhere(self, problem: _Problem, unit: Unit, width: int, n_tiles: int) -> Launch:
        transposed = problem.transposed
        threads, run = 128, 2 if transposed else min(16 // self.dtype.itemsize, 8)
        if unit == "fma":
            header, threads, run = "thread_product", 256, 4
            product = template("ThreadProduct", width, transposed)
        elif self._is_true_float32:
            header, product = "split_product", template("SplitProduct", width, transposed, run)
        else:
            header = "warp_product"
            atom = f"cute::{self._warp_atom()}"
            element = ELEMENT_TYPES[self.dtype]
            product = template("WarpProduct", element, atom, width, transposed, run)
        stages, stage_bytes = self._ring(unit, width, transposed)
        piece = math.gcd(problem.n, run)
        return Launch(
            "gemm_portable",
            template("PortableGemm", product, stages, piece, problem.epilogue.type),
            (n_tiles, 1),
            threads,
            dict(a=problem.a.address, b=problem.b.address, **_common_arguments(problem)),
            stages * stage_bytes,
            (f"gemm/{header}.cuh",),
        )

    def _ring(self, unit: Unit, width: int, transposed: bool) -> tuple[int, int]:
        """The number of stages, and the bytes of one."""
        is_padded = self.dtype is torch.float32 and (transposed or unit == "fma")  # see `Operand`
        stage_bytes = 64 * (TILE_HEIGHT + width + 16 * is_padded)
        if self.limits.arch < 80:  # before cp.async, registers hold the step that is under way
            return 2, stage_bytes
        # A second block hides more than a third stage.
        is_crowded = self.limits.blocks_that_fit(3 * stage_bytes) < 2
        return 2 if is_crowded and width <= _MAX_WIDTH_OF_TWO_BLOCKS else 3, stage_bytes

    def _warp_atom(self) -> str:
        if self.limits.arch < 80:
            return _TURING_ATOMS[self.dtype]
        types, arch = _ATOM_TYPES[self.dtype], 89 if self.dtype is torch.float8_e4m3fn else 80
        return f"SM{arch}_16x8x{32 // self.dtype.itemsize}_{types}{types[:3]}_TN"


def _tile_width(unit: Unit, n: int) -> int:
    return min(WIDTHS[unit], key=lambda width: ceil_div(n, width) * (width + _TILE_OVERHEAD))


def _common_arguments(problem: _Problem) -> Struct:
    sizes: Struct = dict(n_samples=problem.n_samples, n_neurons=problem.n_neurons)
    sizes |= dict(n=problem.n, n_splits=problem.n_splits)
    sizes |= dict(a_stride=problem.a.stride, b_stride=problem.b.stride, c_stride=problem.c.stride)
    return dict(c=problem.c.address, problem=sizes, epilogue=problem.epilogue.arguments)
