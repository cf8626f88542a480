"""How far away a scene is whose cameras all face one way, so that their poses cannot tell."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from fusefield.radiance import Views

_SIDE = 64
_OTHER_VIEWS = 8
_DEPTHS = 2 ** torch.arange(-2, 10, 0.125)  # in spreads of the cameras


def typical_depth(views: Views, spread: float) -> float | None:
    """At which most of the middle view's pixels look like those of other views, if any do.

    Distortion is left out: the result need only be right within a factor of two.
    """
    cameras = views.cameras.resized(torch.tensor([_SIDE, _SIDE]))
    places = cameras.poses[:, :, 3]
    middle = int((places - places.mean(0)).norm(dim=1).argmin())
    others = [view for view in range(len(views)) if view != middle]
    colours, directions = _small(views, middle), cameras.rays_of_view(middle)[1].nan_to_num()
    points = spread * _DEPTHS[:, None, None, None] * directions
    errors = []
    for view in others[:: max(len(others) // _OTHER_VIEWS, 1)]:
        shift, rotation = (
            (places[middle] - places[view]).float(),
            cameras.poses[view, :, :3].float(),
        )
        across, back = ((points + shift) @ rotation * torch.tensor([1, -1, 1])).split(2, dim=-1)
        focal_lengths, centre = cameras.intrinsics[view].split(2)
        grid = (across / -back * focal_lengths + centre) * (2 / _SIDE) - 1
        picture = _small(views, view).expand(len(grid), -1, -1, -1)
        seen = grid_sample(picture, grid, padding_mode="border", align_corners=False)
        is_inside = (grid.abs().amax(-1) < 1) & (back[..., 0] < 0)
        errors.append((seen - colours).abs().mean(1).where(is_inside, torch.nan))
    by_view = torch.stack(errors)
    is_seen = by_view.isfinite().float().mean(0) >= 0.5
    by_depth = by_view.nanmean(0).where(is_seen, torch.nan)
    least, best = by_depth.nan_to_num(torch.inf).min(0)
    is_clear = least < 0.5 * by_depth.nanmean(0)  # a plain wall fits any depth
    return spread * float(_DEPTHS[best[is_clear]].median()) if is_clear.any() else None


def _small(views: Views, view: int) -> Tensor:
    picture: Tensor = interpolate(views.picture(view).movedim(-1, 0)[None, :3], _SIDE, mode="area")
    return picture
