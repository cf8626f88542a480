"""How kernels read a quantised model's tables: as codes, or expanded beforehand."""

from __future__ import annotations

import math
from itertools import accumulate

import torch

from fusefield.cuda.encodings.grid import Tables, grid_type
from fusefield.cuda.launch import CUDA_TYPES, Argument, Launch, Slot, Struct, ceil_div, template
from fusefield.cuda.planning.jobs import fill_array, in_launches
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import level_sizes

CODE_TYPES = {torch.int8: "Int8Codes", torch.float8_e4m3fn: "Float8Codes"}

_HEADERS = ("quantized/grid.cuh",)
_THREADS = 256
_RUN_BYTES = 32


def as_codes(spec: ModelSpec, grid: Grid, dtype: torch.dtype, codes: Slot, scales: Slot) -> Tables:
    """`codes` and `scales` are those of all the model's grids."""
    n_earlier = sum(len(each.levels) for each in spec.grids[: spec.grids.index(grid)])
    shift = n_earlier - grid.levels[0].first_feature // grid.n_features_per_level
    kind = template("QuantizedGrid", CODE_TYPES[dtype], grid_type(spec, grid))
    return Tables(kind, dict(codes=codes, scales=scales + 4 * shift), _HEADERS)


def as_expanded(spec: ModelSpec, grid: Grid, halves: Slot) -> Tables:
    return Tables(template("ExpandedGrid", grid_type(spec, grid)), halves, _HEADERS)


def expand(
    spec: ModelSpec, dtype: torch.dtype, codes: Slot, scales: Slot, to: torch.dtype, tables: Slot
) -> list[Launch]:
    sizes = level_sizes(spec)
    run = math.gcd(_RUN_BYTES // to.itemsize, *sizes)
    starts = [0, *accumulate(sizes)]
    kernel = template("ExpandTables", CODE_TYPES[dtype], CUDA_TYPES[to], run)
    launches = []
    for levels in in_launches(range(len(sizes))):
        jobs: list[Argument] = [
            dict(first_run=starts[i] // run, n_runs=sizes[i] // run) for i in levels
        ]
        arguments: Struct = dict(
            codes=codes, scales=scales + 4 * levels[0], tables=tables, levels=fill_array(jobs)
        )
        n_blocks = ceil_div(max(sizes[i] for i in levels), run * _THREADS)
        launches.append(
            Launch("expand_tables", kernel, (n_blocks, len(levels)), _THREADS, arguments)
        )
    return launches
