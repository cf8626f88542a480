"""Seeded initial parameters, equal to tiny-cuda-nn's bit for bit."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fusefield.config.section import to_float32
from fusefield.reference import pcg32
from fusefield.specs.model import ModelSpec

GRID_AMPLITUDE = to_float32(1e-4)
_CHUNK_BITS = 15  # small enough for the cache, and for PyTorch not to wake its threads


def initial_params(spec: ModelSpec, seed: int) -> Tensor:
    """A float32 vector on the CPU. One stream of draws serves all of it, in storage order."""
    with torch.device("cpu"):
        params = torch.empty(spec.n_params, dtype=torch.float32)
        if spec.network:
            _fill_matrices(params[: spec.n_matrix_params], spec, seed)
        for grid in spec.grids:
            start = spec.n_matrix_params + grid.levels[0].first_param
            _fill_grid(params[start : start + grid.n_params], seed, start)
    return params


def _draws(seed: int, first: int, count: int) -> Iterator[tuple[int, Tensor]]:
    """Draws `first` to `first + count` in [0, 1), as (position from `first`, chunk)."""
    steps = torch.arange(min(count, 2**_CHUNK_BITS))
    # Advancing is affine in the state, so every chunk reuses the same two vectors.
    increments = pcg32.advance(0, steps, _CHUNK_BITS)
    multipliers = pcg32.advance(1, steps, _CHUNK_BITS) - increments
    positions = torch.arange(0, count, 2**_CHUNK_BITS)
    states = pcg32.advance(pcg32.first_state(seed), first + positions)
    for position, state in zip(positions.tolist(), states.tolist(), strict=True):
        words = pcg32.word(multipliers * state + increments)[: count - position]
        yield position, (words >> 9).float() * 2.0**-23


def _fill_matrices(params: Tensor, spec: ModelSpec, seed: int) -> None:
    for position, draws in _draws(seed, 0, len(params)):
        params[position : position + len(draws)] = draws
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
    for position, draws in _draws(seed, first_draw, 4 * quarter):
        values = ((2 * draws - 1) * GRID_AMPLITUDE).view(-1, 4)  # exact but for one rounding
        for i in range(4):
            part = params[i * quarter + position // 4 :][: len(values)]
            part.copy_(values[: len(part), i])
