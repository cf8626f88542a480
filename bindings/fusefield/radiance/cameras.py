"""Poses and lenses, and the rays of their pixels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

_NEWTON_STEPS = 10
_MAX_RESIDUAL = 1e-5  # in focal lengths


@dataclass(frozen=True)
class Cameras:
    """Each camera looks along its -z, with y up. A pixel's centre is at (column, row) + 0.5.

    Args:
        poses: From camera to world, (n, 3, 4). In float64, since maps have large coordinates.
        intrinsics: (n, 4) in pixels: the focal length and the principal point, each x and y.
        sizes: (n, 2) integers: width and height.
        distortions: (n, 6): the radial k1 to k4, and the tangential p1 and p2.
        is_fisheye: (n,). Such a lens distorts the angle from its axis, and others its tangent.

    Example:
        >>> pose, lens = torch.eye(4)[None, :3].double(), torch.tensor([[1.0, 1.0, 0.5, 0.5]])
        >>> size, no_fisheye = torch.tensor([[1, 1]]), torch.tensor([False])
        >>> cameras = radiance.Cameras(pose, lens, size, torch.zeros(1, 6), no_fisheye)
        >>> cameras.rays_of_view(0)[1].tolist()
        [[[0.0, 0.0, -1.0]]]
    """

    poses: Tensor
    intrinsics: Tensor
    sizes: Tensor
    distortions: Tensor
    is_fisheye: Tensor

    def __len__(self) -> int:
        return len(self.poses)

    def __getitem__(self, views: slice | Sequence[int]) -> Cameras:
        return Cameras(*(tensor[views] for tensor in self.tensors()))

    @staticmethod
    def joined(parts: Sequence[Cameras]) -> Cameras:
        """The cameras of all `parts`."""
        return Cameras(*map(torch.cat, zip(*map(Cameras.tensors, parts), strict=True)))

    def tensors(self) -> list[Tensor]:
        """The constructor's arguments."""
        return [getattr(self, each.name) for each in fields(self)]

    def to(self, device: torch.device | str) -> Cameras:
        """The same on `device`."""
        return Cameras(*(tensor.to(device) for tensor in self.tensors()))

    def resized(self, sizes: Tensor) -> Cameras:
        """The same views with other `sizes`, (n, 2) or (2,)."""
        sizes = sizes.expand_as(self.sizes)
        factors = (sizes / self.sizes).repeat(1, 2)
        return replace(self, intrinsics=self.intrinsics * factors, sizes=sizes)

    def rays(self, views: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Origins in float64, and directions of length one, which are NaN where a lens has none.

        Args:
            views: The numbers of cameras, in any shape.
            points: A place in the picture of each, in pixels, with x and y last.
        """
        intrinsics, poses = self.intrinsics[views], self.poses[views]
        plane = (points - intrinsics[..., 2:]) / intrinsics[..., :2]
        if self._is_distorted:
            plane = _undistorted(plane, self.distortions[views])
        radius = plane.norm(dim=-1, keepdim=True)
        is_fisheye = self.is_fisheye[views][..., None]
        x, y = (plane * torch.sinc(radius / math.pi).where(is_fisheye, 1)).split(1, dim=-1)
        forwards = radius.cos().masked_fill(radius > math.pi, math.nan).where(is_fisheye, 1)
        right, up, back = poses[..., :3].float().unbind(-1)
        directions = normalize(x * right - y * up - forwards * back, dim=-1)
        return poses[..., 3].expand_as(directions), directions

    def rays_of_view(self, view: int) -> tuple[Tensor, Tensor]:
        """Those through the centres of all pixels of a `view`, (height, width, 3)."""
        device = self.poses.device
        centres = [torch.arange(n, device=device) + 0.5 for n in self.sizes[view].tolist()]
        points = torch.stack(torch.meshgrid(*centres, indexing="xy"), dim=-1)
        return self.rays(torch.tensor([[view]], device=device), points)

    @functools.cached_property
    def _is_distorted(self) -> bool:
        return bool(self.distortions.any())


def _undistorted(distorted: Tensor, coefficients: Tensor) -> Tensor:
    """Inverts the lens by Newton's method."""
    k1, k2, k3, k4, p1, p2 = coefficients.unbind(-1)
    x, y = wanted_x, wanted_y = distorted.unbind(-1)
    for _ in range(_NEWTON_STEPS):
        square = x * x + y * y
        radial = 1 + square * (k1 + square * (k2 + square * (k3 + square * k4)))
        slope = 2 * (k1 + square * (2 * k2 + square * (3 * k3 + square * 4 * k4)))
        factor = radial + 2 * (p1 * y + p2 * x)
        error_x, error_y = x * factor + p2 * square - wanted_x, y * factor + p1 * square - wanted_y
        xx, yy = factor + x * (x * slope + 4 * p2), factor + y * (y * slope + 4 * p1)
        xy = x * y * slope + 2 * (p1 * x + p2 * y)
        determinant = xx * yy - xy * xy
        x = x - (yy * error_x - xy * error_y) / determinant
        y = y - (xx * error_y - xy * error_x) / determinant
    # Beyond the picture that it was fitted to, the polynomial folds back on itself.
    is_found = (error_x.hypot(error_y) < _MAX_RESIDUAL) & (determinant > 0) & (radial > 0)
    return torch.stack([x, y], dim=-1).where(is_found[..., None], math.nan)
