"""Where the scene of a capture lies: as its file says, or else where its cameras look."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.config.section import Section
from fusefield.errors import ConfigError
from fusefield.radiance import Views
from fusefield.radiance.scene import MAX_AABB_SCALE
from fusefield.tasks.captures.parallax import typical_depth
from fusefield.tasks.captures.transforms import Transforms, number
from fusefield.tasks.errors import TaskError

_NGP_SCALE = 0.33
_SIDE_PER_DISTANCE = 0.75  # as in Blender's scenes and instant-ngp's captures
_UNBOUNDED = 16
_VIEWS_TO_INSPECT = 16
_NEARLY_PARALLEL = math.cos(math.radians(10))
_BACKDROP_TOLERANCE, _BACKDROP_SHARE = 0.02, 0.8


def place_scene(views: Views, transforms: Transforms) -> dict[str, Any]:
    keys = transforms.keys
    directions, rgba = _borders_of(views)
    is_cut_out = bool(rgba[:, 3].mean() < 0.5)
    backdrop = None if is_cut_out else _plain_backdrop(directions, rgba[:, :3])
    try:
        scale, aabb_scale = number(keys, "scale", 0), number(keys, "aabb_scale", 0)
        if scale < 0 or not (aabb_scale == 0 or 1 <= aabb_scale <= MAX_AABB_SCALE):
            raise ValueError(f"scale must be positive, and aabb_scale from 1 to {MAX_AABB_SCALE}")
        aabb_scale = aabb_scale or (1 if is_cut_out or backdrop else _UNBOUNDED)
        centre, side = _seen_by(views, is_bounded=aabb_scale == 1)
        if (offset := keys.get("offset")) is not None:
            offset = offset if isinstance(offset, list) else [offset] * 3
            if len(offset) != 3:
                raise ValueError("offset must be a list of 3 numbers")
            scale = scale or _NGP_SCALE
            shifts = [number({"offset": each}, "offset", 0.5) for each in offset]
            centre = (0.5 - centre.new_tensor(shifts)) / scale
        if (box := keys.get("aabb")) is not None:
            low, high = (
                centre.new_tensor(each)
                for each in Section({"aabb": box}, "transforms").corners("aabb", 3)
            )
            centre, scale = (low + high) / 2, 1 / float((high - low).max())
    except (ConfigError, ValueError) as error:
        raise TaskError(f"cannot use {transforms.path}: {error}") from error
    side = 1 / scale if scale else side
    # Rounded, so that another machine's arithmetic can resume the run.
    n_decimals = 3 - math.floor(math.log10(side))
    return {
        "centre": [round(each, n_decimals) + 0.0 for each in centre.tolist()],
        "side": round(side, n_decimals),
        "aabb_scale": 2 ** math.ceil(math.log2(aabb_scale)),
        "backdrop": backdrop or False,
    }


def _borders_of(views: Views) -> tuple[Tensor, Tensor]:
    """The directions and RGBA near the edges of some pictures, which show what lies around."""
    parts = []
    for view in range(0, len(views), max(len(views) // _VIEWS_TO_INSPECT, 1)):
        picture = views.picture(view)
        # Undistorting leaves many pictures with a black frame.
        rows, columns = (torch.arange(n // 16, n - n // 16) for n in picture.shape[:2])
        sides = (rows[:1], columns), (rows[-1:], columns), (rows, columns[:1]), (rows, columns[-1:])
        places = torch.cat([torch.cartesian_prod(*side) for side in sides])
        _, directions = views.cameras.rays(torch.tensor([view]), places.flip(1) + 0.5)
        parts.append(torch.cat([directions, picture[places.unbind(1)]], dim=1))
    borders = torch.cat(parts).double()
    borders = borders[borders.isfinite().all(1)]
    return borders[:, :3], borders[:, 3:]


def _plain_backdrop(directions: Tensor, colours: Tensor) -> list[float] | None:
    """Its colour, if nearly all pixels show one that changes only evenly with the direction."""
    if not len(colours):
        return None
    terms = pad(directions, (0, 1), value=1)
    is_backdrop = torch.ones(len(colours), dtype=torch.bool)
    for _ in range(4):  # each fit leaves out more of an object that reaches the edges
        fit = torch.linalg.lstsq(terms[is_backdrop], colours[is_backdrop], driver="gelsd").solution
        errors = (terms @ fit - colours).abs().amax(1)
        is_backdrop = errors <= errors.median()
    if (errors < _BACKDROP_TOLERANCE).double().mean() < _BACKDROP_SHARE:
        return None
    return [round(each, 3) for each in colours[is_backdrop].mean(0).tolist()]


def _seen_by(views: Views, is_bounded: bool) -> tuple[Tensor, float]:
    """The centre and side of a cube."""
    cameras = views.cameras
    mean = cameras.poses[:, :, 3].mean(0)
    places, axes = cameras.poses[:, :, 3] - mean, -cameras.poses[:, :, 2]
    spread = float(places.norm(dim=1).max())
    if spread <= 1e-12 * float(mean.norm()):
        raise ValueError("all its cameras are in one place, from where no depth can be found")
    across = torch.eye(3) - axes[:, :, None] * axes[:, None]
    if axes.mean(0).norm() > _NEARLY_PARALLEL:
        focus = axes.mean(0) * (typical_depth(views, spread) or 3 * spread)
    else:  # the point nearest to all axes
        focus = (
            torch.linalg.pinv(across.mean(0), rtol=1e-3)
            @ (across @ places[..., None]).mean(0)[:, 0]
        )
        if (((focus - places) * axes).sum(1) > 0).double().mean() < 0.8:  # they look outwards
            return mean + 3 * spread * axes.mean(0), 4 * spread
    distance = float((focus - places).norm(dim=1).median())
    half_angle = (cameras.sizes / 2 / cameras.intrinsics[:, :2]).amax(1).median().atan()
    in_view = 2 * float(half_angle.sin()) if is_bounded else 0
    return mean + focus, distance * max(_SIDE_PER_DISTANCE, in_view)
