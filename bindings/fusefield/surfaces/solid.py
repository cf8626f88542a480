"""The solid that a mesh or a cloud of points encloses, with its signed distance."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusefield.cpu.triangles import TriangleTree
from fusefield.surfaces import clouds
from fusefield.surfaces.extraction import extract_mesh
from fusefield.surfaces.mending import NUDGE, mend
from fusefield.surfaces.mesh import RandomPoints, area_normals, areas_of, unit

SHEET_THICKNESS = 0.006
"""As a share of the longest side."""

_POINTS_AT_ONCE = 2**18
_POINTS_TO_TRY = 2**16
_HULL_RESOLUTION = 128
# Uneven, so that no flat wall runs through the points of the hull's lattice.
_HULL_BOUNDS = (-0.1031, -0.1013, -0.1057), (1.1019, 1.1049, 1.1003)
_FARTHEST = 1e15  # its square is finite in float32


class Solid:
    """What a mesh encloses, by its winding numbers.

    Faces are turned outwards, holes are spanned, parts that overlap are united, and sheets without
    an inside get a thickness. It computes on the CPU, and gives no gradients.

    Args:
        vertices: (n, 3), in any units.
        faces: (m, 3) numbers of vertices.

    Example:
        >>> solid = meshes.Solid(*fusefield.extract_mesh(lambda p: (p - 0.5).norm(dim=1) - 0.3, 32))
        >>> round(solid.distance(torch.tensor([0.5, 0.5, 0.7])).item(), 2)
        -0.1
    """

    def __init__(self, vertices: Any, faces: Any) -> None:
        with torch.device("cpu"):
            vertices, faces = _as_rows(vertices, "vertices").double(), _as_rows(faces, "faces")
            if faces.is_floating_point() or not len(faces):
                raise ValueError("faces must be one row of integers or more")
            used, faces = faces.long().unique(return_inverse=True)
            if used[0] < 0 or used[-1] >= len(vertices):
                raise ValueError(
                    f"faces must be numbers of vertices, from 0 to {len(vertices) - 1}"
                )
            self._low, self._side = _cube_around(vertices[used], "vertices")
            self._walls, self._sheets, self._has_holes = mend(
                self._into_cube(vertices[used]), faces
            )
            self._wall_tree, self._sheet_tree = (
                TriangleTree(each) if len(each) else None for each in (self._walls, self._sheets)
            )

    @classmethod
    def from_points(cls, points: Any, normals: Any, max_resolution: int = 512) -> Solid:
        """The solid whose surface runs through `points` (n, 3), at right angles to `normals`.

        It is a mesh as fine as the points allow, of at most `max_resolution` cells a side.
        """
        with torch.device("cpu"):
            points, normals = _as_rows(points, "points").double(), _as_rows(normals, "normals")
            if len(points) != len(normals):
                raise ValueError(f"there are {len(points)} points, but {len(normals)} normals")
            low, side = _cube_around(points, "points")
            in_cube = ((points - low) / side).float()
            vertices, faces = clouds.mesh_through(in_cube, normals.double(), max_resolution)
            if not len(faces):
                raise ValueError(
                    "no surface runs through the points at right angles to the normals"
                )
            return cls(vertices.double() * side + low, faces)

    @property
    def triangles(self) -> Tensor:
        """The corners (n, 3, 3) of the faces as they were mended, with both sides of each sheet."""
        return self._from_cube(self._sides())

    @property
    def bounds(self) -> Tensor:
        """Their lowest and highest corner, (2, 3)."""
        return self._from_cube(torch.stack(self._sides().flatten(0, 1).aminmax(dim=0)))

    @property
    def sheet_share(self) -> float:
        """The share of the faces' area that has no inside, and was given a thickness."""
        walls, sheets = (float(areas_of(each).sum()) for each in (self._walls, self._sheets))
        return sheets / (walls + sheets)

    def distance(self, points: Tensor) -> Tensor:
        """From `points` (..., 3) to the surface, negative inside. Near a hole it is an estimate."""
        dtype = torch.promote_types(points.dtype, torch.float32)
        return (self._each(self._distance, points).to(dtype) * self._side).to(points.device)

    def contains(self, points: Tensor) -> Tensor:
        """Whether the distance of `points` (..., 3) is negative, which is quicker to tell."""
        return self._each(self._contains, points).to(points.device)

    def surface_points(
        self, n: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Up to `n` points that `generator` spreads evenly over the faces, and their normals.

        Those that are not on the surface, as within another part, are left out.
        Both are float64, and on the CPU.
        """
        with torch.device("cpu"):
            points, normals, _ = RandomPoints(self._sides()).draw(n, generator)
            lift = NUDGE * normals
            is_exposed = self._contains(points - lift / 64) & ~self._contains(points + lift)
            return self._from_cube(points[is_exposed]), normals[is_exposed].double()

    def points_near(self, spreads: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A point to train on for each of `spreads` (n,), in float64 and on the CPU.

        `generator` draws a place on the faces, or on what spans their holes, and a normal random
        offset with that standard deviation along each axis.
        """
        with torch.device("cpu"):
            points = RandomPoints(torch.cat([self._sides(), self._lids])).draw(
                len(spreads), generator
            )[0]
            offsets = spreads.cpu()[:, None] * torch.randn(points.shape, generator=generator)
            return self._from_cube(points) + offsets

    def clear_triangles(self, clearance: float) -> Tensor:
        """Those of `triangles` that have the outside before them and the inside behind them.

        Up to about `clearance` from one, the distance is the height above it, and needs no search.
        It is tried at each triangle's centre, and at many random points.
        """
        with torch.device("cpu"):
            sides, generator = self._sides(), torch.Generator().manual_seed(0)
            centres = sides.mean(1), unit(area_normals(sides)), torch.arange(len(sides))
            drawn = RandomPoints(sides).draw(_POINTS_TO_TRY, generator)
            points, normals, owners = map(torch.cat, zip(centres, drawn, strict=True))
            points, lift = self._from_cube(points), clearance * normals
            is_clear = torch.ones(len(sides), dtype=torch.bool)
            is_clear[owners[self.contains(points + lift) | ~self.contains(points - lift)]] = False
            return self._from_cube(sides[is_clear])

    def _each(self, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        if points.shape[-1:] != (3,) or not points.isfinite().all():
            raise ValueError(
                f"points must be finite and of shape (..., 3), not {tuple(points.shape)}"
            )
        with torch.device("cpu"):
            results = []
            for some in points.detach().reshape(-1, 3).split(_POINTS_AT_ONCE):
                some = self._into_cube(some.cpu())
                # Neighbours visit the same triangles, which then are in the processor's cache.
                order = (
                    ((some.clamp(0, 1) * 31).long() * torch.tensor([1, 32, 1024])).sum(1).argsort()
                )
                found = function(some[order])
                results.append(torch.empty_like(found).index_copy_(0, order, found))
            return torch.cat(results).view(points.shape[:-1])

    def _into_cube(self, points: Tensor) -> Tensor:
        return ((points.double() - self._low) / self._side).clamp(-_FARTHEST, _FARTHEST).float()

    def _from_cube(self, points: Tensor) -> Tensor:
        return points.double() * self._side + self._low

    def _contains(self, points: Tensor) -> Tensor:
        is_inside = self._from_sheets(points) < 0
        return (
            is_inside | (self._wall_tree.windings(points) > 0.5) if self._wall_tree else is_inside
        )

    def _distance(self, points: Tensor) -> Tensor:
        if not (tree := self._wall_tree):
            return self._from_sheets(points)
        found, feet = tree.nearest(points)
        lengths, signs = (points - feet).norm(dim=1), _signs(tree, points)
        # A face is no surface if the point's own kind of space lies beyond it too, as within
        # another part. That is looked at off its edges, where other faces may be close.
        corners = self._walls[found[:, 0]]
        inwards = corners.mean(1) - feet
        inwards *= (8 * NUDGE / inwards.norm(dim=1, keepdim=True)).clamp(max=1)
        beyond = feet + inwards - NUDGE * signs.sign()[:, None] * unit(area_normals(corners))
        is_false = _signs(tree, beyond) * signs > 0
        if is_false.any() and self._hull_tree:
            from_hull = self._hull_tree.distances(points[is_false])
            lengths[is_false] = lengths[is_false].maximum(from_hull)
        return self._from_sheets(points).minimum(lengths * signs)

    def _from_sheets(self, points: Tensor) -> Tensor:
        if not self._sheet_tree:
            return torch.full_like(points[:, 0], math.inf)
        return self._sheet_tree.distances(points) - SHEET_THICKNESS / 2

    def _sides(self) -> Tensor:
        lift = SHEET_THICKNESS / 2 * unit(area_normals(self._sheets))[:, None]
        return torch.cat([self._walls, self._sheets + lift, self._sheets.flip(1) - lift])

    @functools.cached_property
    def _hull(self) -> Tensor:
        """Coarse triangles of the walls' outside, with lids on their holes."""
        tree = self._wall_tree
        assert tree
        vertices, faces = extract_mesh(
            lambda points: tree.distances(points) * _signs(tree, points),
            _HULL_RESOLUTION,
            bounds=_HULL_BOUNDS,
            device="cpu",
        )
        return vertices[faces]

    @functools.cached_property
    def _hull_tree(self) -> TriangleTree | None:
        return TriangleTree(self._hull) if len(self._hull) else None

    @functools.cached_property
    def _lids(self) -> Tensor:
        if not (self._wall_tree and self._has_holes):
            return self._walls[:0]
        return self._hull[self._wall_tree.distances(self._hull.mean(1)) > 0.25 / _HULL_RESOLUTION]


def _signs(tree: TriangleTree, points: Tensor) -> Tensor:
    """Across a hole they pass smoothly through zero, about as steeply as a distance does."""
    return (2 - 4 * tree.windings(points)).clamp(-1, 1)


def _as_rows(values: Any, name: str) -> Tensor:
    if not isinstance(values, Tensor):  # older releases of PyTorch have no unsigned integers
        array = np.array(values)
        values = torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)
    rows: Tensor = values.detach().cpu()
    if rows.shape[1:] != (3,):
        raise ValueError(f"{name} must have the shape (n, 3), not {tuple(rows.shape)}")
    return rows


def _cube_around(points: Tensor, name: str) -> tuple[Tensor, float]:
    """Its lowest corner and its side."""
    if not (len(points) and points.isfinite().all()):
        raise ValueError(f"{name} must be finite, and one or more")
    low, high = points.aminmax(dim=0)
    side = float((high - low).max())
    if not 0 < side < math.inf:
        raise ValueError(f"the {name} must not all coincide")
    return (low + high - side) / 2, side
