"""Evaluating a field on a regular lattice, a bounded tile at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

Predictor = Callable[[Tensor], Tensor]

POINTS_PER_TILE = {"cuda": 2**20, "cpu": 2**16}


def centres(indices: Tensor, size: Sequence[int]) -> Tensor:
    """float64 points (n, dimensions) of the unit cube for cells that are counted with x fastest."""
    columns = []
    for length in size:
        columns.append(((indices % length).double() + 0.5) / length)
        indices = indices // length
    return torch.stack(columns, dim=1)


def tiles(size: Sequence[int], device: torch.device, label: str) -> Iterator[Tensor]:
    """The indices of all cells in order, as whole rows."""
    n_cells, width = math.prod(size), size[0]
    step = max(1, POINTS_PER_TILE[device.type] // width) * width
    for start in tqdm(range(0, n_cells, step), desc=label, unit="tile", delay=1, leave=False):
        yield torch.arange(start, min(start + step, n_cells), device=device)


def clamped(outputs: Tensor) -> Tensor:
    """Within [0, 1]. An infinity becomes NaN, because clamping would hide it."""
    return torch.where(outputs.isfinite(), outputs.clamp(0, 1), math.nan)
