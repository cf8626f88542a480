"""Marching through occupancy grids."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.reference.samples import Packed, pack

MAX_STEPS = 2**24  # float32 cannot tell more apart
_STEPS_AT_ONCE = 2**22


def intersect(origins: Tensor, directions: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each ray enters and leaves each box, and whether it does."""
    walls = (boxes.reshape(-1, 2, 3) - origins[:, None, None]) / directions[:, None, None]
    # NaN comes from a ray that runs within a wall, which then does not limit it.
    is_free = walls.isnan().any(2) & (directions[:, None] == 0) & origins[:, None].isfinite()
    first, second = walls.unbind(2)
    enters = torch.minimum(first, second).masked_fill(is_free, -math.inf).amax(-1)
    leaves = torch.maximum(first, second).masked_fill(is_free, math.inf).amin(-1)
    return enters, leaves, (leaves > enters) & (leaves > 0) & leaves.isfinite()


class March(NamedTuple):
    """Rays and grids, in float32."""

    origins: Tensor
    directions: Tensor
    binaries: Tensor
    boxes: Tensor
    near: Tensor
    far: Tensor
    is_wanted: Tensor | None
    step_size: float
    cone_angle: float

    def spans(self) -> tuple[Tensor, Tensor, Tensor]:
        """From each ray's first box to its last, within the planes, and whether there is any."""
        enters, leaves, hits = intersect(self.origins, self.directions, self.boxes)
        enter = enters.masked_fill(~hits, math.inf).amin(1).maximum(self.near)
        leave = leaves.masked_fill(~hits, -math.inf).amax(1).minimum(self.far)
        crosses = (leave > enter) & self.near.isfinite()
        return enter, leave, crosses if self.is_wanted is None else crosses & self.is_wanted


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


def follow(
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


def march(
    rays: March, limit: int, budget: int | None, follow: Callable[..., tuple[Tensor, ...]] = follow
) -> Packed:
    """Each ray's first `limit` steps whose middles lie in occupied cells."""
    enter, leave, crosses = rays.spans()
    near, enter, leave = (each.double().where(crosses, 0) for each in (rays.near, enter, leave))
    steps = Steps(near, float(rays.step_size), float(rays.cone_angle))
    first, last = steps.number_at(enter), steps.number_at(leave)
    start, *last_edges = steps.edge(torch.stack([first, last, last + 1], dim=1)).unbind(1)
    n_steps = (last - first + (sum(last_edges) / 2 < leave)).where(crosses, 0)
    if (n_steps > MAX_STEPS).any():
        raise too_many_steps(rays.step_size)
    counts, starts, ends = follow(*rays[:4], steps._replace(starts=start), n_steps.long(), limit)
    indices = torch.repeat_interleave(counts)
    origins, directions = (each.index_select(0, indices) for each in rays[:2])
    positions = origins + directions * ((starts + ends) / 2)[:, None]
    return pack(counts, [indices, starts, ends, positions], rays.is_wanted, budget)


def too_many_steps(step_size: float) -> ValueError:
    return ValueError(
        f"a ray would take over {MAX_STEPS:,} steps of {step_size:g}; take longer steps, and give"
        " directions of length one"
    )
