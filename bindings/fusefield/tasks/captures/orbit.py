"""A path around a scene, which keeps to the side that its cameras saw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import normalize

from fusefield.radiance import Cameras

_LARGEST_GAP = 2 * math.pi / 3  # between cameras that still go all the way round
_FEW_VIEWS, _RAYS_PER_VIEW = 4, 1024


@dataclass(frozen=True)
class Orbit:
    """All that a checkpoint must know of its capture to be rendered without it."""

    centre: Sequence[float]
    up: Sequence[float]
    start: Sequence[float]
    """The first camera, from the centre."""
    angle: float
    focal_length: float
    size: Sequence[int]
    picture_size: Sequence[int]
    """Before shrinking. A lens without w and h is in these pixels."""
    kind = "capture"

    @staticmethod
    def around(centre: Sequence[float], cameras: Cameras, picture_size: Sequence[int]) -> Orbit:
        rights, ups, _, places = cameras.poses.unbind(-1)
        # People hold a camera level, so up is across all that point right.
        mean_up = ups.mean(0)
        spread = rights.T @ rights / len(rights) - 0.01 * mean_up.outer(mean_up)
        up = torch.linalg.eigh(spread).eigenvectors[:, 0]
        up = up if up @ mean_up >= 0 else -up
        east = normalize(cross(up, torch.eye(3).to(up)[up.abs().argmin()]), dim=0)
        axes = torch.stack([east, cross(up, east), up])
        x, y, heights = axes @ (places - places.new_tensor(centre)).T
        turns = torch.atan2(y, x).sort().values
        gap, last = turns.diff(append=turns[:1] + 2 * math.pi).max(0)
        first, radius = (
            turns.roll(-1)[last],
            x.hypot(y).median().clamp(min=0.1 * heights.abs().max()),
        )
        start = torch.stack([radius * first.cos(), radius * first.sin(), heights.median()]) @ axes
        angle = 2 * math.pi - (float(gap) if gap > _LARGEST_GAP else 0)
        lens = float(cameras.intrinsics[0, 0]), cameras.sizes[0].tolist()
        return Orbit(list(centre), up.tolist(), start.tolist(), angle, *lens, list(picture_size))

    def cameras(self, n: int) -> Cameras:
        centre, up, start = torch.tensor([self.centre, self.up, self.start], dtype=torch.float64)
        n_gaps = n if self.angle == 2 * math.pi else max(n - 1, 1)
        turns = torch.arange(n).double()[:, None] * (self.angle / n_gaps)
        height = (start @ up) * up
        places = height + (start - height) * turns.cos() + cross(up, start) * turns.sin()
        backs = normalize(places)
        rights = normalize(cross(up.expand_as(backs), backs))
        lens = [self.focal_length, self.focal_length, self.size[0] / 2, self.size[1] / 2]
        return Cameras(
            poses=torch.stack([rights, cross(backs, rights), backs, centre + places], dim=-1),
            intrinsics=torch.tensor([lens] * n),
            sizes=torch.tensor([self.size] * n),
            distortions=torch.zeros(n, 6),
            is_fisheye=torch.zeros(n, dtype=torch.bool),
        )

    def some_rays(self) -> list[Tensor]:
        """The origins and directions of random pixels of a few views, the same on each call."""
        cameras, generator, drawn = self.cameras(_FEW_VIEWS), torch.Generator().manual_seed(0), []
        for view in range(len(cameras)):
            rays = torch.cat(torch.broadcast_tensors(*cameras.rays_of_view(view)), -1).view(-1, 6)
            drawn.append(rays[torch.randint(len(rays), (_RAYS_PER_VIEW,), generator=generator)])
        return [each.contiguous() for each in torch.cat(drawn).split(3, dim=1)]

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Orbit:
        return Orbit(**{key: value for key, value in stored.items() if key != "kind"})
