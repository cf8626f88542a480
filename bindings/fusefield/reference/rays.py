"""Scans along rays, and marching through occupancy grids."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_STEPS_AT_ONCE = 2**22


def recurrence(
    terms: Tensor, factors: Tensor | None, is_first: Tensor, backwards: bool
) -> tuple[Tensor, Tensor]:
    """Each result is its factor times the result before it on the ray, plus its term.

    Sums, products and their gradients all have this form. Also returns those results before,
    which are zero where a ray starts. `backwards` starts at each ray's last sample instead.
    """
    if backwards:
        flipped = None if factors is None else factors.flip(0)
        results, before = recurrence(terms.flip(0), flipped, is_first.roll(-1).flip(0), False)
        return results.flip(0), before.flip(0)
    results, is_complete, reach = terms.clone(), is_first, 1
    while reach < len(terms):  # each round doubles how far back a result reaches
        earlier = _delayed(results, reach)
        if factors is not None:
            earlier = factors * earlier.masked_fill(is_complete, 0)
            factors = factors * _delayed(factors, reach).masked_fill(is_complete, 0)
        results = torch.where(is_complete, results, results + earlier)
        is_complete, reach = is_complete | _delayed(is_complete, reach), 2 * reach
    return results, results.roll(1).masked_fill(is_first, 0)


def _delayed(values: Tensor, n: int) -> Tensor:
    return pad(values[:-n], (n, 0))


class Steps(NamedTuple):
    """How rays are cut up. A step that starts at t is max(size, t * cone_angle) long."""

    starts: Tensor
    """For each ray, in float64."""
    size: float
    cone_angle: float

    def edge(self, numbers: Tensor) -> Tensor:
        """Where the steps (n_rays, any) with these numbers start."""
        starts = self.starts[:, None]
        if not self.cone_angle:
            return starts + numbers * self.size
        even = torch.minimum(numbers, self._n_even()[:, None])
        return (starts + even * self.size) * (1 + self.cone_angle) ** (numbers - even)

    def number_at(self, distances: Tensor) -> Tensor:
        """The step of each ray that holds this distance."""
        evenly = (distances - self.starts) / self.size
        if not self.cone_angle:
            return evenly.floor()
        n_even = self._n_even()
        growth = (distances / (self.starts + n_even * self.size)).log()
        return evenly.where(evenly <= n_even, n_even + growth / math.log1p(self.cone_angle)).floor()

    def _n_even(self) -> Tensor:
        return (1 / self.cone_angle - self.starts / self.size).ceil().clamp(min=0)


def march(
    origins: Tensor,
    directions: Tensor,
    binaries: Tensor,
    boxes: Tensor,
    steps: Steps,
    n_steps: Tensor,
    limit: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of each ray's `n_steps`, the first `limit` whose middles lie in occupied cells.

    Returns how many that are for each ray, and their starts and ends.
    """
    longest = int(n_steps.max()) if len(origins) else 0
    numbers = torch.arange(longest + 1, dtype=torch.float64, device=origins.device)
    n_rays, parts = max(_STEPS_AT_ONCE // len(numbers), 1), []
    for first in range(0, max(len(origins), 1), n_rays):
        rays = slice(first, first + n_rays)
        edges = steps._replace(starts=steps.starts[rays]).edge(numbers).float()
        starts, ends = edges[:, :-1], edges[:, 1:]
        points = origins[rays, None] + directions[rays, None] * ((starts + ends) / 2)[..., None]
        is_kept = is_occupied(points, binaries, boxes) & (numbers[:-1] < n_steps[rays, None])
        is_kept &= is_kept.cumsum(1) <= limit
        parts.append((is_kept.sum(1), starts[is_kept], ends[is_kept]))
    counts, starts, ends = map(torch.cat, zip(*parts, strict=True))
    return counts, starts, ends


def is_occupied(points: Tensor, binaries: Tensor, boxes: Tensor) -> Tensor:
    """The first box that holds a point decides."""
    found = torch.zeros_like(points[..., 0], dtype=torch.bool)
    sides = boxes.new_tensor(binaries.shape[1:])
    for level in reversed(range(len(boxes))):
        low, high = boxes[level].split(3)
        cells = (points - low) * (sides / (high - low))
        is_inside = ((cells >= 0) & (cells < sides)).all(-1)
        x, y, z = cells.where(is_inside[..., None], 0).long().unbind(-1)
        found = binaries[level][x, y, z].where(is_inside, found)
    return found
