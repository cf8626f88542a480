"""Distances, winding numbers and rays for many triangles, in native code."""

import torch
from torch import Tensor

from fusefield._native import CpuTriangleTree
from fusefield.cpu.borrowed import thread_count


class TriangleTree:
    """Of `corners` (triangles, 3, 3), which should be of the order of 1.

    Points are (n, 3) and finite. Results are on the CPU, and the same for any number of threads.
    """

    def __init__(self, corners: Tensor) -> None:
        rows = _as_points(corners.flatten(0, 1))
        self._count = len(corners)
        assert 0 < self._count < 2**31 and len(rows) == 3 * self._count and rows.isfinite().all()
        self._native = CpuTriangleTree(rows.data_ptr(), self._count)

    def nearest(self, points: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The `k` nearest triangles (n, k) in their order, and the nearest place on the first."""
        assert 0 < k <= min(CpuTriangleTree.MAX_NEIGHBOURS, self._count)
        points = _as_points(points)
        found, feet = points.new_empty((len(points), k), dtype=torch.long), points.clone()
        outputs = found.data_ptr(), feet.data_ptr()
        self._native.nearest(points.data_ptr(), len(points), k, *outputs, thread_count())
        return found, feet

    def distances(self, points: Tensor) -> Tensor:
        distances: Tensor = (self.nearest(points)[1] - _as_points(points)).norm(dim=1)
        return distances

    def windings(self, points: Tensor) -> Tensor:
        """How often the triangles wrap each point: 1 within a closed surface, and 0 outside."""
        points = _as_points(points)
        results = points.new_empty(len(points))
        self._native.windings(points.data_ptr(), len(points), results.data_ptr(), thread_count())
        return results

    def first_hits(self, origins: Tensor, directions: Tensor) -> Tensor:
        """The triangle that each ray meets first, or -1."""
        origins, directions = map(_as_points, torch.broadcast_tensors(origins, directions))
        found = origins.new_empty(len(origins), dtype=torch.long)
        rays = origins.data_ptr(), directions.data_ptr()
        self._native.first_hits(*rays, len(found), found.data_ptr(), thread_count())
        return found


def _as_points(points: Tensor) -> Tensor:
    assert points.shape[1:] == (3,)
    return points.detach().to("cpu", torch.float32).contiguous()
