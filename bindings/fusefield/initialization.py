"""Seeded initial parameters, equal to tiny-cuda-nn's bit for bit."""

import math

import torch
from torch import Tensor

from fusefield import _native
from fusefield.config.section import to_float32
from fusefield.specs.model import ModelSpec

GRID_AMPLITUDE = to_float32(1e-4)


def initial_params(spec: ModelSpec, seed: int) -> Tensor:
    """A float32 vector on the CPU. One stream of draws serves all of it, in storage order."""
    params = torch.empty(spec.n_params, dtype=torch.float32, device="cpu")
    if spec.network:
        _fill_matrices(params[: spec.n_network_params], spec, seed)
    for grid in spec.grids:
        start = spec.n_network_params + grid.levels[0].first_param
        _fill_grid(params[start : start + grid.n_params], seed, start)
    return params


def _draw(into: Tensor, seed: int, first: int, stride: int) -> None:
    _native.draw_uniform(into.data_ptr(), len(into), seed % 2**64, first, stride)


def _fill_matrices(params: Tensor, spec: ModelSpec, seed: int) -> None:
    _draw(params, seed, 0, 1)
    is_sine = spec.network is not None and spec.network.activation == "Sine"
    sizes = [rows * columns for rows, columns in spec.matrices]
    for i, matrix in enumerate(params.split(sizes)):
        rows, columns = spec.matrices[i]
        if not columns:
            continue
        if is_sine and i == 0:
            amplitude = to_float32(30 / columns)
        else:
            fan = columns if is_sine else rows + columns
            amplitude = to_float32(math.sqrt(to_float32(6 / fan)))
        matrix.mul_(2).mul_(amplitude).sub_(amplitude)


def _fill_grid(params: Tensor, seed: int, first_draw: int) -> None:
    """Consecutive draws go to the four quarters of the table in turn."""
    quarter = 128 * -(-len(params) // 512)
    for i, part in enumerate(params.split(quarter)):
        _draw(part, seed, first_draw + i, 4)
    params.sub_(0.5).mul_(2 * GRID_AMPLITUDE)  # the difference is exact, so this rounds once
