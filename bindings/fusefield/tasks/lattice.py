"""Evaluating a field on a regular lattice, a bounded tile at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fusefield.modules import Module

Predictor = Callable[[Tensor], Tensor]

POINTS_PER_TILE = {"cuda": 2**20, "cpu": 2**16}


def predictor_of(model: torch.nn.Module) -> Callable[..., Any]:
    """As `Trainer.predict`, for a model without a Trainer."""

    @torch.no_grad()
    def predict(*inputs: Tensor) -> Any:
        if not isinstance(model, Module):
            return model(*inputs)
        return model._evaluator_for(model.params)(inputs[0], model.params, torch.float32, False)

    return predict


def centres(indices: Tensor, size: Sequence[int]) -> Tensor:
    """float64 points (n, dimensions) of the unit cube for cells that are counted with x fastest."""
    columns = []
    for length in size:
        columns.append(((indices % length).double() + 0.5) / length)
        indices = indices // length
    return torch.stack(columns, dim=1)


def row_centres(rows: Tensor, size: Sequence[int]) -> Tensor:
    """The same for all cells of whole rows, without a division for each."""
    points = rows.new_empty((len(rows), size[0], len(size)), dtype=torch.float64)
    points[..., :1] = centres(torch.arange(size[0], device=rows.device), size[:1])
    if len(size) > 1:
        points[..., 1:] = centres(rows, size[1:])[:, None]
    return points.flatten(0, 1)


def tiles(size: Sequence[int], device: torch.device, label: str) -> Iterator[Tensor]:
    """The numbers of all rows in order, a tile's worth at a time."""
    n_rows, step = math.prod(size[1:]), max(1, POINTS_PER_TILE[device.type] // size[0])
    starts = range(0, n_rows, step)
    for start in tqdm(starts, desc=label, unit="tile", delay=1, mininterval=0.5, leave=False):
        yield torch.arange(start, min(start + step, n_rows), device=device)


def clamped(outputs: Tensor) -> Tensor:
    """Within [0, 1]. An infinity becomes NaN, because clamping would hide it."""
    return outputs.clamp(0, 1) + 0 * outputs
