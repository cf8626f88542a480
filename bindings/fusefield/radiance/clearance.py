"""The space between the cameras of a capture that goes round its subject."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from fusefield.radiance.cameras import Cameras

_RESOLUTION = 32
_N_NEIGHBOURS = 3
_SPACINGS, _MAX_SHARE_OF_DISTANCE = 2, 0.6  # how far the space around a camera reaches
_MARGIN = 0.1  # around the hull of the cameras, as a share of their distance
_CAMERAS_AT_ONCE = 256


def cells_between(cameras: Cameras, places: Tensor, n_levels: int, resolution: int) -> Tensor:
    """Marks the cells that lie beside a camera, and that no camera sees from close by.

    Only cameras count that one on the far side looks at. To it a wall there could show any
    background, and that wall would stand before every view from in between. The floor and the
    walls of a room lie outside the hull of the cameras, and are never marked.

    `places` are the cameras' in the inner cube, whose side is one.
    """
    axes = -cameras.poses[:, :, 2].to(places)
    half_angles = (cameras.sizes / 2 / cameras.intrinsics[:, :2]).amax(1).atan().to(places)

    def are_in_view(points: Tensor, distances: Tensor, of: Tensor | slice) -> Tensor:
        depths = points @ axes[of].T - (places[of] * axes[of]).sum(1)
        return depths > distances * half_angles[of].cos()

    between = torch.cdist(places, places)
    is_faced = (are_in_view(places, between, slice(None)) & (axes @ axes.T < -0.5)).any(1)
    spacings = between.kthvalue(min(_N_NEIGHBOURS + 1, len(places)), dim=1).values
    radii = (_SPACINGS * spacings).minimum(_MAX_SHARE_OF_DISTANCE * places.norm(dim=1))

    centres = (torch.arange(_RESOLUTION).to(places) + 0.5) / _RESOLUTION - 0.5
    cells = torch.cat(
        [torch.cartesian_prod(*[centres * 2**level] * 3) for level in range(n_levels)]
    )
    sides = normalize(torch.cartesian_prod(*[places.new_tensor([-1, 0, 1])] * 3)).T
    margin = _MARGIN * places.norm(dim=1).median()
    is_among = (cells @ sides <= (places @ sides).amax(0) + margin).all(1)
    is_beside, is_seen = torch.zeros(2, len(cells), dtype=torch.bool, device=cells.device)
    for some in torch.arange(len(places), device=cells.device).split(_CAMERAS_AT_ONCE):
        distances = torch.cdist(cells, places[some])
        is_near = distances < radii[some]
        is_beside |= (is_near & is_faced[some]).any(1)
        is_seen |= (is_near & are_in_view(cells, distances, some)).any(1)
    coarse = (is_among & is_beside & ~is_seen).view(1, n_levels, *[_RESOLUTION] * 3)
    return interpolate(coarse.float(), resolution, mode="nearest-exact")[0] > 0
