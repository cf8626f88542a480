"""From places in pictures to directions in the world."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

_NEWTON_STEPS = 10
_MAX_RESIDUAL = 1e-5  # in focal lengths


def directions(
    points: Tensor,
    views: Tensor,
    rotations: Tensor,
    intrinsics: Tensor,
    distortions: Tensor | None,
    is_fisheye: Tensor,
) -> tuple[Tensor]:
    """`radiance.Cameras` describes the arguments."""
    intrinsics, is_fisheye = intrinsics[views], is_fisheye[views][..., None]
    plane = (points - intrinsics[..., 2:]) / intrinsics[..., :2]
    if distortions is not None:
        plane = _undistorted(plane, distortions[views])
    radius = plane.norm(dim=-1, keepdim=True)
    x, y = (plane * torch.sinc(radius / math.pi).where(is_fisheye, 1)).split(1, dim=-1)
    forwards = radius.cos().masked_fill(radius > math.pi, math.nan).where(is_fisheye, 1)
    right, up, back = rotations[views].unbind(-1)
    return (normalize(x * right - y * up - forwards * back, dim=-1),)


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
