"""Pictures with their cameras."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.radiance.cameras import Cameras

_WHITE = {torch.uint8: 255, torch.int16: 65535}
_SPARE_TRIES = 256  # so that even a draw of one pixel finds a usable one


@dataclass(frozen=True)
class Views:
    """Pictures stay in their own type, and become sRGB and alpha from 0 to 1 when they are used.

    Args:
        cameras: One for each picture.
        names: One for each picture.
        pixels: Those of all pictures, row by row: (n_pixels, channels) of grey or RGB, and perhaps
            alpha, by which they are not multiplied. int16 holds the bits of 16-bit levels.
        is_known: (n_pixels,), False where a mask hides a pixel.
        is_linear: Whether the colours are linear radiance, which may exceed 1.

    Example:
        >>> pose, lens = torch.eye(4)[None, :3].double(), torch.tensor([[1.0, 1.0, 0.5, 0.5]])
        >>> size, no_fisheye = torch.tensor([[1, 1]]), torch.tensor([False])
        >>> cameras = radiance.Cameras(pose, lens, size, torch.zeros(1, 6), no_fisheye)
        >>> views = radiance.Views(cameras, ["red"], torch.tensor([[255, 0, 0]]).byte())
        >>> views.draw(1)[2].tolist()
        [[1.0, 0.0, 0.0, 1.0]]
    """

    cameras: Cameras
    names: Sequence[str]
    pixels: Tensor
    is_known: Tensor | None = None
    is_linear: bool = False

    def __len__(self) -> int:
        return len(self.cameras)

    def to(self, device: torch.device | str) -> Views:
        """The same on `device`."""
        cameras, pixels = self.cameras.to(device), self.pixels.to(device)
        is_known = None if self.is_known is None else self.is_known.to(device)
        return replace(self, cameras=cameras, pixels=pixels, is_known=is_known)

    def draw(
        self, n: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The origins, directions and RGBA of `n` known pixels, at random by `generator`."""
        n_known = n if self._has_all_rays else n + _SPARE_TRIES
        places = self._draw_known(n_known, generator)
        views = torch.searchsorted(self._starts, places, right=True) - 1
        within, widths = places - self._starts[views], self.cameras.sizes[views, 0]
        centres = torch.stack([within % widths, within // widths], dim=1) + 0.5
        origins, directions = self.cameras.rays(views, centres)
        if not self._has_all_rays:
            kept = _first(n, directions[:, 0].isfinite())
            origins, directions, places = origins[kept], directions[kept], places[kept]
        return origins, directions, self._as_rgba(self.pixels[places])

    def picture(self, view: int) -> Tensor:
        """The RGBA of a `view`, (height, width, 4), with NaN where a mask hides it."""
        rows = slice(*self._starts[view : view + 2].tolist())
        rgba = self._as_rgba(self.pixels[rows])
        if self.is_known is not None:
            rgba = rgba.where(self.is_known[rows, None], torch.nan)
        return rgba.view(*self.cameras.sizes[view].flip(0).tolist(), 4)

    def _draw_known(self, n: int, generator: torch.Generator | None) -> Tensor:
        def below(end: int, count: int) -> Tensor:
            return torch.randint(end, (count,), generator=generator, device=self.pixels.device)

        if self.is_known is None:
            return below(len(self.pixels), n)
        if self._known_share < 0.25:  # then a list of them is smaller than the failed tries
            return self._known_places[below(len(self._known_places), n)]
        places = below(len(self.pixels), round((n + _SPARE_TRIES) / self._known_share))
        return places[_first(n, self.is_known[places])]

    def _as_rgba(self, pixels: Tensor) -> Tensor:
        white = _WHITE.get(pixels.dtype)
        values = pixels.float() if white is None else (pixels.int() & white) / white
        n_colours = 3 if values.shape[1] >= 3 else 1
        colours = values[:, :n_colours].expand(-1, 3)
        alpha = pad(values[:, n_colours:], (0, 1), value=1)[:, :1].clamp(0, 1)
        return torch.cat([to_srgb(colours) if self.is_linear else colours, alpha], dim=1)

    @functools.cached_property
    def _starts(self) -> Tensor:
        return pad(self.cameras.sizes.prod(1).cumsum(0), (1, 0))

    @functools.cached_property
    def _has_all_rays(self) -> bool:
        """Without distortion, a lens can only fail furthest from its axis."""
        if self.cameras.distortions.any():
            return False
        sizes = self.cameras.sizes[:, None]
        corners = 0.5 + (sizes - 1) * sizes.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
        views = torch.arange(len(self), device=sizes.device)[:, None].expand(-1, 4)
        return bool(self.cameras.rays(views, corners)[1].isfinite().all())

    @functools.cached_property
    def _known_share(self) -> float:
        assert self.is_known is not None
        return int(self.is_known.count_nonzero()) / len(self.is_known)

    @functools.cached_property
    def _known_places(self) -> Tensor:
        assert self.is_known is not None
        if not self._known_share:
            raise ValueError("the masks hide every pixel")
        return self.is_known.nonzero()[:, 0]


def _first(n: int, is_good: Tensor) -> Tensor:
    """The places of the first `n` good ones, which repeat if they are fewer. It does not wait."""
    ranks = is_good.cumsum(0)
    wanted = torch.arange(n, device=ranks.device) % ranks[-1].clamp(min=1)
    return torch.searchsorted(ranks, wanted, right=True).clamp(max=len(ranks) - 1)


def over(rgba: Tensor, background: Tensor | float) -> Tensor:
    return rgba[..., :3] * rgba[..., 3:] + background * (1 - rgba[..., 3:])


def to_srgb(linear: Tensor) -> Tensor:
    linear = linear.clamp(min=0)
    return torch.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def to_linear(srgb: Tensor) -> Tensor:
    return torch.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
