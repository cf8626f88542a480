"""The directions of pixels."""

import torch
from torch import Tensor

from fusefield.cuda.device import Device
from fusefield.cuda.planning.single import launch


def directions(
    gpu: Device,
    points: Tensor,
    views: Tensor,
    rotations: Tensor,
    intrinsics: Tensor,
    distortions: Tensor | None,
    is_fisheye: Tensor,
) -> tuple[Tensor]:
    shape = torch.broadcast_shapes(points.shape[:-1], views.shape)
    found, has_one_view = points.new_empty(*shape, 3), views.numel() == 1
    launch(
        gpu,
        "ray_directions",
        "RayDirections",
        shape.numel(),
        points=points.expand(*shape, 2).contiguous(),
        views=(views if has_one_view else views.expand(shape)).long().contiguous(),
        rotations=rotations.contiguous(),
        intrinsics=intrinsics.float().contiguous(),
        distortions=None if distortions is None else distortions.float().contiguous(),
        is_fisheye=is_fisheye.bool().contiguous(),
        n_points=shape.numel(),
        n_views=len(rotations),
        has_one_view=has_one_view,
        directions=found,
    )
    return (found,)
