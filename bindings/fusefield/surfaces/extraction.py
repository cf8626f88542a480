"""The mesh on which a field has some value."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusefield.base.tensors import chosen_device
from fusefield.surfaces import cases
from fusefield.surfaces.mesh import Mesh
from fusefield.surfaces.search import CORNER_KEYS, Cells, crossed_cells, numbers_of

MAX_RESOLUTION = 2**16
_CELLS_AT_ONCE = 2**19
_LARGEST_VALUE = 1e18  # stands in for infinity; its square is finite
# Vertices keep this share of an edge away from its ends, so that no two of them coincide.
_LEAST_MARGIN = 1e-3
_FLOAT32_STEPS_PER_CELL = 16


@torch.no_grad()
def extract_mesh(
    field: Callable[[Tensor], Any],
    resolution: int | Sequence[int],
    level: float = 0,
    bounds: Any = None,
    beam: int | None = None,
    device: torch.device | str | None = None,
    *,
    coarsest: int = 32,
) -> Mesh:
    """Returns the vertices (n, 3) and faces (m, 3) of the surface on which `field` is `level`.

    The field is evaluated only near that surface, and need not be a distance. The mesh is
    manifold, and closed unless the surface leaves `bounds`. It faces the higher values.

    Args:
        field: From points (n, 3) to values (n,) or (n, 1).
        resolution: The cells along each axis, as one number or three.
        level: The value on the surface.
        bounds: The lowest and the highest corner of the box to search; by default the unit cube.
        beam: Keeps only this many cells of each level, those closest to the surface, which bounds
            time and memory. A `RuntimeWarning` tells if that left any out.
        device: Of the points and the results. By default that of a module, or else the GPU if
            there is one.
        coarsest: The search begins with at least this many cells along the longest side. A
            separate piece that is smaller than those is found only if the values slope towards it,
            as distances do.

    Example:
        >>> vertices, faces = fusefield.extract_mesh(lambda p: (p - 0.5).norm(dim=1) - 0.3, 64)
        >>> len(vertices) - len(faces) // 2  # Euler's number of a sphere
        2
    """
    size = _size_of(resolution)
    for name, count in (("beam", 1 if beam is None else beam), ("coarsest", coarsest)):
        if not (isinstance(count, Integral) and count > 0):
            raise ValueError(f"{name} is {count!r}, but must be a positive integer")
    if not math.isfinite(level):
        raise ValueError(f"level is {level}, but must be finite")
    lattice = _Lattice(field, size, _box_of(bounds), device)

    def sample(numbers: Tensor) -> Tensor:
        return _values_at(lattice.points(numbers), field, level)

    cells, widest = crossed_cells(sample, size, coarsest, beam, lattice.device)
    if beam and widest > beam:
        warnings.warn(
            f"the beam of {beam:,} cells was too narrow, so parts of the surface may be missing: a"
            f" level had {widest:,} or more. Widen it, or lower the resolution",
            RuntimeWarning,
            stacklevel=3,
        )
    return _triangulate(cells, lattice)


class _Lattice:
    """Its points are float32, unless the field is float64 or the box is far from the origin."""

    def __init__(self, field: Any, size: Sequence[int], box: Tensor, device: Any) -> None:
        held = []
        if isinstance(field, torch.nn.Module):
            held = [*field.parameters(), *field.buffers()]
        self.device = torch.device(device or (held[0].device if held else chosen_device()))
        cells_to_origin = float((box.abs().amax(0) / box.diff(dim=0) * box.new_tensor(size)).max())
        is_far = cells_to_origin * torch.finfo(torch.float32).eps > 1 / _FLOAT32_STEPS_PER_CELL
        if is_far and held and all(each.dtype is not torch.float64 for each in held):
            raise ValueError(
                "bounds is too far from the origin for the float32 of this module to tell its cells"
                " apart; lower the resolution, or pass a function that shifts the points"
            )
        is_double = is_far or any(each.dtype is torch.float64 for each in held[:1])
        dtype = torch.float64 if is_double else torch.float32
        self.margin = max(_LEAST_MARGIN, cells_to_origin * torch.finfo(dtype).eps)
        self._axes = [
            torch.linspace(low, high, n + 1, dtype=torch.float64, device=self.device).to(dtype)
            for (low, high), n in zip(box.T.tolist(), size, strict=True)
        ]

    def points(self, numbers: Tensor) -> Tensor:
        return torch.stack([axis[numbers[:, i]] for i, axis in enumerate(self._axes)], 1)


def _values_at(points: Tensor, field: Callable[[Tensor], Any], level: float) -> Tensor:
    values = torch.as_tensor(field(points), device=points.device)
    if values.shape not in ((len(points),), (len(points), 1)):
        raise ValueError(
            f"field gave values of shape {tuple(values.shape)} for {len(points)} points, but must"
            " give one for each; choose a column, as in lambda points: model(points)[:, 0]"
        )
    values = values.flatten().to(torch.promote_types(values.dtype, torch.float32)) - level
    if values.isnan().any():
        raise ValueError(f"field is NaN at {points[values.isnan()][0].tolist()}")
    return values.clamp(-_LARGEST_VALUE, _LARGEST_VALUE).float()


def _triangulate(cells: Cells, lattice: _Lattice) -> Mesh:
    """Each crossed edge has a vertex. Its key is its lower point's, times 4, plus its axis."""
    device = lattice.device
    table = torch.tensor(
        [
            each + [(-1, -1, -1)] * (cases.MAX_TRIANGLES - len(each))
            for each in cases.triangles_by_case()
        ],
        device=device,
    )
    lower, axes = torch.tensor(cases.EDGES, device=device).T
    upper, bits = lower + 2**axes, 2 ** torch.arange(8, device=device)
    edge_keys = 4 * torch.tensor(CORNER_KEYS, device=device)[lower] + axes
    chunks = list(
        zip(
            cells.keys.split(_CELLS_AT_ONCE),
            cells.values.view(len(cells.keys), 8).split(_CELLS_AT_ONCE),
            strict=True,
        )
    )

    def crossings(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cell, edge = ((values[:, lower] < 0) != (values[:, upper] < 0)).nonzero().T
        return cell, edge, 4 * keys[cell] + edge_keys[edge]

    crossed = torch.cat([crossings(*chunk)[2].unique() for chunk in chunks]).unique()
    shares, faces = cells.values.new_empty(len(crossed)), []
    for keys, values in chunks:
        cell, edge, found = crossings(keys, values)
        vertices = keys.new_empty(len(keys), len(cases.EDGES))
        vertices[cell, edge] = places = torch.searchsorted(crossed, found)
        start, end = values[cell, lower[edge]], values[cell, upper[edge]]
        shares[places] = start / (start - end)
        case = ((values < 0) * bits).sum(1)
        cell, triangle = (table[..., 0] >= 0)[case].nonzero().T
        faces.append(vertices[cell[:, None], table[case[cell], triangle]])

    def place(keys: Tensor, shares: Tensor) -> Tensor:
        numbers = numbers_of(keys >> 2)
        start = lattice.points(numbers)
        end = lattice.points(numbers + torch.eye(3, dtype=torch.long, device=device)[keys & 3])
        return start.lerp(end, shares.clamp(lattice.margin, 1 - lattice.margin)[:, None].to(end))

    points = map(place, crossed.split(_CELLS_AT_ONCE), shares.split(_CELLS_AT_ONCE))
    return Mesh(torch.cat(list(points)), torch.cat(faces))


def _size_of(resolution: Any) -> list[int]:
    sides = np.asarray(resolution)
    is_count = sides.dtype.kind in "iu" and sides.shape in ((), (3,))
    if not (is_count and sides.min() >= 1 and sides.max() <= MAX_RESOLUTION):
        raise ValueError(
            f"resolution is {resolution!r}, but must be one integer from 1 to {MAX_RESOLUTION},"
            " or three"
        )
    return [int(side) for side in np.broadcast_to(sides, 3)]


def _box_of(bounds: Any) -> Tensor:
    corners = ((0, 0, 0), (1, 1, 1)) if bounds is None else bounds
    try:
        ends = [torch.as_tensor(end, dtype=torch.float64, device="cpu") for end in corners]
        box = torch.stack([end.expand(3) for end in ends])
        if len(box) == 2 and box.isfinite().all() and (box[0] < box[1]).all():
            return box
    except (RuntimeError, TypeError, ValueError):
        pass
    raise ValueError(
        f"bounds is {bounds!r}, but must be a lowest and a highest corner, such as"
        " [[-1, -1, -1], [1, 1, 1]]"
    )
