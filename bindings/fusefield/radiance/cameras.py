"""Poses and lenses, and the rays of their pixels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from fusefield.autodiff.operation import Operation
from fusefield.backend import Implementations
from fusefield.cuda.rays import cameras as cuda
from fusefield.reference import cameras as reference

_DIRECTIONS = Operation(
    "ray_directions",
    "(Tensor points, Tensor views, Tensor rotations, Tensor intrinsics, Tensor? distortions,"
    " Tensor is_fisheye) -> Tensor[]",
    Implementations(reference.directions, cuda.directions),
)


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
        if len({each.device for each in (points, *self.tensors())}) > 1 or points.shape[-1:] != (
            2,
        ):
            raise ValueError(
                f"points have the shape {tuple(points.shape)} and are on {points.device}, but need"
                f" x and y last, and the device of the cameras, {self.poses.device}"
            )
        views, points = (
            torch.as_tensor(views, device=points.device),
            points.to(torch.result_type(points, self.intrinsics)),
        )
        lenses = self.intrinsics, self.distortions if self._is_distorted else None, self.is_fisheye
        directions = _DIRECTIONS(points, views, self.poses[..., :3].float(), *lenses)
        return self.poses[..., 3][views].expand_as(directions), directions

    def rays_of_view(self, view: int) -> tuple[Tensor, Tensor]:
        """Those through the centres of all pixels of a `view`, (height, width, 3)."""
        device = self.poses.device
        centres = [torch.arange(0.5, n, device=device) for n in self.sizes[view].tolist()]
        points = torch.stack(torch.meshgrid(*centres, indexing="xy"), dim=-1)
        return self.rays(torch.full((1, 1), view, device=device), points)

    @functools.cached_property
    def _is_distorted(self) -> bool:
        return bool(self.distortions.any())
