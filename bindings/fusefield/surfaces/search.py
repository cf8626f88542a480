"""Finding the cells of a lattice that a surface crosses, from coarse to fine.

A cell or a point is a key: its numbers along x, y and z in one integer. Twice a cell's key is that
of its first child, and of its lowest point, on the next finer level.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.surfaces.cases import CORNERS

_BITS = 20
_AXIS_KEYS = [1 << _BITS * axis for axis in range(3)]
CORNER_KEYS = [x + (y << _BITS) + (z << 2 * _BITS) for x, y, z in CORNERS]
# If a cell holds a zero, its corners are on average at most this many sides away from that.
_REACH = 1.125
_FEWEST_CELLS = 8  # along a short side, whose two walls alone would show no slope
_POINTS_PER_CALL = 2**18
_PARENTS_AT_ONCE = {"cpu": 2**15}
_PARENTS_AT_ONCE_ON_A_GPU = 2**19

# A parent's 27 points, with x fastest: among the 8 that each of 8 bricks has, and for each child.
_POINTS = [(x, y, z) for z in range(3) for y in range(3) for x in range(3)]
_WITHIN_BRICKS = [
    8 * CORNERS.index((x // 2, y // 2, z // 2)) + CORNERS.index((x % 2, y % 2, z % 2))
    for x, y, z in _POINTS
]
_OF_CHILDREN = [
    [_POINTS.index((x + i, y + j, z + k)) for i, j, k in CORNERS] for x, y, z in CORNERS
]
_OF_FACES = [[i for i, p in enumerate(_POINTS) if p[a] == end] for end in (0, 2) for a in range(3)]

Sampler = Callable[[Tensor], Tensor]
"""From the numbers (n, 3) of the finest lattice's points to values, which are negative inside."""


class Cells(NamedTuple):
    keys: Tensor
    remoteness: Tensor
    """About the distance from the surface in cells, or negative if that crosses the cell."""
    values: Tensor
    """At the 8 corners. Only the finest level keeps them."""


def numbers_of(keys: Tensor) -> Tensor:
    return torch.stack([keys >> _BITS * axis & (1 << _BITS) - 1 for axis in range(3)], -1)


def crossed_cells(
    sample: Sampler, size: Sequence[int], coarsest: int, beam: int | None, device: torch.device
) -> tuple[Cells, int]:
    """Also returns the most cells that a level had, before the beam cut them down."""
    stride = 1
    while min(max(size) // coarsest, min(size) // _FEWEST_CELLS) >= 2 * stride:
        stride *= 2
    numbers = [torch.arange(-(-side // (2 * stride)), device=device) for side in size]
    x, y, z = (each * key for each, key in zip(numbers, _AXIS_KEYS, strict=True))
    parents, widest = (z[:, None, None] + y[:, None] + x).flatten(), 0
    while True:
        cells = _Level(sample, size, stride, device).search(parents, beam)
        widest = max(widest, len(cells.keys))
        if beam and len(cells.keys) > beam:
            best = cells.remoteness.topk(beam, largest=False, sorted=False).indices.sort().values
            cells = Cells(*(each[best] for each in cells))
        if stride == 1 or not len(cells.keys):
            return cells, widest
        parents, stride = cells.keys.sort().values, stride // 2


class _Level:
    """Evaluates each point once, so that cells agree even if the field is not quite repeatable.

    Points come in bricks: the 8 that have the keys of a parent's children.
    """

    def __init__(
        self, sample: Sampler, size: Sequence[int], stride: int, device: torch.device
    ) -> None:
        self._sample, self._stride = sample, stride
        self._size, self._corners, self._within_bricks, self._of_children, self._of_faces = (
            torch.tensor(each, device=device)
            for each in (size, CORNER_KEYS, _WITHIN_BRICKS, _OF_CHILDREN, _OF_FACES)
        )
        self._bricks, self._visited = _Store(), _Store()
        self._at_once = _PARENTS_AT_ONCE.get(device.type, _PARENTS_AT_ONCE_ON_A_GPU)

    def search(self, parents: Tensor, beam: int | None) -> Cells:
        """The children that may hold some of the surface.

        The finest level keeps those that do, and follows the surface to where no parent led.
        """
        found: list[Cells] = []
        while len(parents):
            self._evaluate_around(parents)
            self._visited.add(parents, parents.new_empty(len(parents), 0))
            onward = []
            for some in parents.split(self._at_once):
                values = self._bricks.get(some[:, None] + self._corners).flatten(1)
                values = values[:, self._within_bricks]
                found.append(self._children(some, values))
                if self._stride == 1:
                    onward.append(self._visited.missing(self._neighbours(some, values)))
            if not onward or (beam and sum(len(each.keys) for each in found) > beam):
                break
            parents = torch.cat(onward).unique()
        return Cells(*map(torch.cat, zip(*found, strict=True)))

    def _evaluate_around(self, parents: Tensor) -> None:
        bricks = parents
        for step in _AXIS_KEYS:
            bricks = torch.cat([bricks, bricks + step]).unique()
        bricks = self._bricks.missing(bricks)
        values = torch.empty(len(bricks), 8, dtype=torch.float32, device=bricks.device)
        for start in range(0, len(bricks), _POINTS_PER_CALL // 8):
            some = slice(start, start + _POINTS_PER_CALL // 8)
            numbers = numbers_of((2 * bricks[some, None] + self._corners).flatten())
            values[some] = self._sample((numbers * self._stride).minimum(self._size)).view(-1, 8)
        self._bricks.add(bricks, values)

    def _children(self, parents: Tensor, values: Tensor) -> Cells:
        keys, corners = 2 * parents[:, None] + self._corners, values[:, self._of_children]
        # The field may be no distance, so its steepest slope within the parent stands for 1.
        block = values.view(-1, 3, 3, 3)
        rises = torch.stack([block.diff(dim=d).abs().amax((1, 2, 3)) for d in (1, 2, 3)], 1)
        remoteness = corners.abs().mean(2) / rises.norm(dim=1, keepdim=True)
        is_crossed = _is_mixed(corners)
        is_kept = is_crossed if self._stride == 1 else is_crossed | (remoteness <= _REACH)
        remoteness = torch.where(is_crossed, -1 / (1 + remoteness), remoteness)
        kept = is_kept.flatten().nonzero()[:, 0]
        kept = kept[self._is_within(keys.flatten()[kept], self._stride)]
        corners = corners.flatten(0, 1)[:, : 8 if self._stride == 1 else 0]
        return Cells(keys.flatten()[kept], remoteness.flatten()[kept], corners[kept])

    def _neighbours(self, parents: Tensor, values: Tensor) -> Tensor:
        """Those beyond a face that the surface crosses."""
        steps = self._corners[[1, 2, 4]]
        keys = parents[:, None] + torch.cat([-steps, steps])
        keys = keys[_is_mixed(values[:, self._of_faces])]
        return keys[self._is_within(keys, 2)]  # a number of -1 has become a large one

    def _is_within(self, keys: Tensor, stride: int) -> Tensor:
        return (numbers_of(keys) * stride < self._size).all(1)


def _is_mixed(values: Tensor) -> Tensor:
    return (values.amin(-1) < 0) & (values.amax(-1) >= 0)


class _Store:
    """Rows by key, in sorted runs of ever smaller lengths, so that adding a few is cheap."""

    def __init__(self) -> None:
        self._runs: list[tuple[Tensor, Tensor]] = []

    def add(self, keys: Tensor, rows: Tensor) -> None:
        """The keys are sorted, and new."""
        while self._runs and len(self._runs[-1][0]) <= 4 * len(keys):
            earlier_keys, earlier_rows = self._runs.pop()
            keys, order = torch.cat([earlier_keys, keys]).sort()
            rows = torch.cat([earlier_rows, rows])[order]
        if len(keys):
            self._runs.append((keys, rows))

    def missing(self, keys: Tensor) -> Tensor:
        for known, _ in self._runs:
            keys = keys[known[torch.searchsorted(known[:-1], keys)] != keys]
        return keys

    def get(self, keys: Tensor) -> Tensor:
        found = None
        for known, rows in self._runs:
            places = torch.searchsorted(known[:-1], keys)
            is_here = (known[places] == keys)[..., None]
            found = rows[places] if found is None else rows[places].where(is_here, found)
        assert found is not None
        return found
