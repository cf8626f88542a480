"""The surface through points with normals."""

import math

import torch
from torch import Tensor

from fusefield.cpu.triangles import TriangleTree
from fusefield.surfaces.extraction import extract_mesh
from fusefield.surfaces.mesh import Mesh, first_at_each_place, unit

_MIN_POINTS = 32
_NEIGHBOURS = 12
_POINTS_AT_ONCE = 2**18
_MAX_STRAY_SHARE = 0.2
# So that a lone outlier does not stand for a wall.
_MAX_RADIUS_IN_MEDIANS = 4
_CELLS_PER_RADIUS = 3
_MIN_RESOLUTION = 64
_MARGIN = 0.1


def mesh_through(points: Tensor, normals: Tensor, max_resolution: int) -> Mesh:
    """The points are in the unit cube. Those that are repeated or lack a normal are left out."""
    usable = (normals.isfinite().all(1) & normals.any(1)).nonzero()[:, 0]
    usable = usable[first_at_each_place(points[usable]).unique()]
    if len(usable) < _MIN_POINTS:
        raise ValueError(
            f"it has {len(usable)} different points with a normal, but needs {_MIN_POINTS}"
        )
    cloud = _Cloud(points[usable], unit(normals[usable]).float())
    side = 1 + 2 * _MARGIN
    resolution = max(math.ceil(_CELLS_PER_RADIUS * side / cloud.median_radius), _MIN_RESOLUTION)
    bounds = -_MARGIN, 1 + _MARGIN
    return extract_mesh(cloud.distance, min(resolution, max_resolution), 0, bounds, device="cpu")


class _Cloud:
    """Near the points their tangent planes tell the inside, and further off their winding number.

    A point's radius is the distance to the last of its nearest neighbours.
    """

    def __init__(self, points: Tensor, normals: Tensor) -> None:
        self._points, self._tree = points, TriangleTree(points[:, None].expand(-1, 3, 3))
        surveys = (
            self._survey(some, normals) for some in torch.arange(len(points)).split(_POINTS_AT_ONCE)
        )
        radii, is_stray = map(torch.cat, zip(*surveys, strict=True))
        if is_stray.float().mean() > _MAX_STRAY_SHARE:
            raise ValueError(
                f"{is_stray.float().mean():.0%} of its normals point against their neighbours';"
                " orient them first, so that all point outwards"
            )
        self.median_radius = float(radii.median())
        self._radii = radii.clamp(max=_MAX_RADIUS_IN_MEDIANS * self.median_radius)
        normals = torch.where(is_stray[:, None], -normals, normals)
        areas = math.pi * self._radii**2 / _NEIGHBOURS
        volume = (areas[:, None] * normals * (points - points.mean(0))).sum()
        self._normals = -normals if volume < 0 else normals
        self._tiles = TriangleTree(_tiles(points, self._normals, areas))

    def distance(self, places: Tensor) -> Tensor:
        found = self._tree.nearest(places, _NEIGHBOURS)[0]
        offsets, normals = places[:, None] - self._points[found], self._normals[found]
        lengths, radius = offsets.norm(dim=2), self._radii[found].mean(1)
        # The far side of a thin part has no say.
        agreement = ((normals * normals[:, :1]).sum(2) + 0.5).clamp(0, 1)
        weights = agreement * (-((lengths / (radius[:, None] / 2)) ** 2)).softmax(1)
        from_planes = (weights * (offsets * normals).sum(2)).sum(1) / weights.sum(1)
        from_windings = lengths[:, 0] * (2 - 4 * self._tiles.windings(places)).clamp(-1, 1)
        blend: Tensor = from_planes.lerp(
            from_windings, (2 * lengths[:, 0] / radius - 1).clamp(0, 1)
        )
        return blend

    def _survey(self, some: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Their radii, and which of them face against the neighbours that are level with them."""
        found = self._tree.nearest(self._points[some], _NEIGHBOURS + 1)[0][:, 1:]
        offsets, own = self._points[found] - self._points[some, None], normals[some, None]
        is_level = (unit(offsets) * own).sum(2).abs() < 0.3
        votes = ((normals[found] * own).sum(2) * is_level).sum(1)
        return offsets[:, -1].norm(dim=1), votes < 0


def _tiles(points: Tensor, normals: Tensor, areas: Tensor) -> Tensor:
    """An equilateral triangle of that area around each point."""
    across = unit(torch.linalg.cross(normals, torch.eye(3).to(normals)[normals.abs().argmin(1)]))
    up = torch.linalg.cross(normals, across)
    angles = torch.arange(3).to(normals)[:, None] * 2 * math.pi / 3
    spokes: Tensor = angles.cos() * across[:, None] + angles.sin() * up[:, None]
    return points[:, None] + spokes * (areas * 4 / 3**1.5).sqrt()[:, None, None]
