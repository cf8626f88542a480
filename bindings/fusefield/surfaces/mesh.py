"""A triangle mesh, and what follows from its triangles and how they are joined."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_PLACE_BITS = 21


class Mesh(NamedTuple):
    """A pair of `vertices` (n, 3) and `faces` (m, 3), which are numbers of vertices.

    The corners of a face run anticlockwise when it is seen from outside.

    Example:
        >>> vertices, faces = meshes.Mesh(torch.eye(3), torch.tensor([[0, 1, 2]]))
        >>> vertices[faces].shape
        torch.Size([1, 3, 3])
    """

    vertices: Tensor
    faces: Tensor


def area_normals(corners: Tensor) -> Tensor:
    """The normals of triangles (n, 3, 3), each as long as its triangle is large."""
    a, b, c = corners.unbind(1)
    normals: Tensor = torch.linalg.cross(b - a, c - a) / 2
    return normals


def areas_of(corners: Tensor) -> Tensor:
    areas: Tensor = area_normals(corners).norm(dim=1)
    return areas


def unit(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1, eps=1e-30)


class RandomPoints:
    """Draws points of triangles (n, 3, 3), evenly by area or else by the triangles' `weights`."""

    def __init__(
        self, corners: Tensor, weights: Tensor | None = None, device: torch.device | None = None
    ) -> None:
        normals = area_normals(corners)
        # Summed before they move, since a GPU's running sums are not repeatable.
        sums = (normals.norm(dim=1) if weights is None else weights).double().cumsum(0)
        self._corners, self._normals, self._sums = (
            each.to(device) for each in (corners, unit(normals), sums)
        )

    def draw(self, n: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """The points, their normals and their triangles."""
        draws = self._sums.new_empty(n).uniform_(generator=generator) * self._sums[-1]
        chosen = torch.searchsorted(self._sums[:-1], draws, right=True)
        u, v = self._corners.new_empty(2, n, 1).uniform_(generator=generator)
        a, b, c = self._corners.index_select(0, chosen).unbind(1)
        return a.lerp(b.lerp(c, v), u.sqrt()), self._normals.index_select(0, chosen), chosen


def first_of_each(keys: Tensor) -> Tensor:
    """For each key, where it first occurs."""
    distinct, which = keys.unique(return_inverse=True)
    firsts = torch.full_like(distinct, len(keys))
    first: Tensor = firsts.scatter_reduce_(0, which, torch.arange(len(keys)), "amin")[which]
    return first


def first_at_each_place(points: Tensor) -> Tensor:
    """The same for points of the unit cube, whose last few bits do not count."""
    x, y, z = (points * (2**_PLACE_BITS - 1)).round().long().unbind(1)
    return first_of_each(x + (y << _PLACE_BITS) + (z << 2 * _PLACE_BITS))


def edges_of(faces: Tensor) -> tuple[Tensor, Tensor]:
    """For each side (faces, 3): a key that all faces at that edge share, and whether it rises."""
    ends = faces.roll(-1, 1)
    return (faces.minimum(ends) << 32) + faces.maximum(ends), faces < ends


def is_closed(faces: Tensor) -> bool:
    """Whether each edge has two faces, which run along it in opposite directions."""
    keys, rises = edges_of(faces)
    rising, falling = keys[rises].sort().values, keys[~rises].sort().values
    return torch.equal(rising, falling) and bool(rising.diff().all())


def components(n: int, ends: Tensor, other_ends: Tensor) -> Tensor:
    """For each of `n` nodes, the lowest that some path of those links leads to."""
    roots = torch.arange(n, device=ends.device)
    while len(ends):
        roots.scatter_reduce_(0, ends.maximum(other_ends), ends.minimum(other_ends), "amin")
        while not torch.equal(further := roots[roots], roots):
            roots = further
        ends, other_ends = roots[ends], roots[other_ends]
        are_apart = ends != other_ends
        ends, other_ends = ends[are_apart], other_ends[are_apart]
    return roots


def pieces_of(mesh: Mesh) -> Tensor:
    """For each vertex, the lowest of those that it is joined to."""
    faces = mesh.faces
    return components(len(mesh.vertices), faces[:, :2].flatten(), faces[:, 1:].flatten())
