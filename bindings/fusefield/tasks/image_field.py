"""An image as a function of (x, y) on the unit square, and how well another function matches it.

x runs to the right and y down. The centre of pixel (row, column) is at
((column + 1/2) / width, (row + 1/2) / height), and values are levels scaled to [0, 1].
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.nn.functional import grid_sample
from tqdm import trange

from fusefield.tasks.image_files import Levels

Predictor = Callable[[torch.Tensor], torch.Tensor]

MAX_PSNR = 120.0  # stands in for the infinity of an exact match
_PREVIEW_PIXELS = 2**13
# On a GPU one small torch operation costs the host a tenth of a training step, so many steps are
# sampled at once (about 200 MB at most). A CPU does best with what fits in its caches.
_POINTS_PER_DRAW = {"cuda": 2**22, "cpu": 2**17}
_MAX_STEPS_PER_DRAW = 256
_PIXELS_PER_TILE = {"cuda": 2**20, "cpu": 2**14}


class ImageField:
    def __init__(self, levels: Levels, device: torch.device) -> None:
        self.height, self.width, self.n_channels = levels.shape
        self._level_dtype = levels.dtype
        self._white = np.iinfo(levels.dtype).max
        self._values = torch.from_numpy(levels.astype(np.float32)).to(device).div_(self._white)
        self._device = device

    def sample(self, points: torch.Tensor) -> torch.Tensor:
        """Bilinear values (n, channels) at points (n, 2), with the border pixels extended."""
        planes = self._values.permute(2, 0, 1)[None]
        grid = (2 * points).sub_(1)[None, None]
        values = grid_sample(planes, grid, padding_mode="border", align_corners=False)
        return values[0, :, 0].T.contiguous()

    def batches(self, batch: int, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Endless pairs of uniform random points and their values."""
        generator = torch.Generator(self._device).manual_seed(seed)
        n_steps = max(1, min(_POINTS_PER_DRAW[self._device.type] // batch, _MAX_STEPS_PER_DRAW))
        while True:
            points = torch.rand(n_steps * batch, 2, generator=generator, device=self._device)
            yield from zip(points.split(batch), self.sample(points).split(batch), strict=True)

    def estimate_psnr(self, predict: Predictor) -> float:
        """The PSNR over a small, fixed sample of the pixels."""
        generator = torch.Generator().manual_seed(0)
        pixels = torch.randint(self.height * self.width, (_PREVIEW_PIXELS,), generator=generator)
        _, squared_error = self._compare(predict, pixels.to(self._device))
        return _psnr(squared_error.item() / (_PREVIEW_PIXELS * self.n_channels))

    def reconstruct(self, predict: Predictor) -> tuple[Levels, float]:
        """The predicted image, and the PSNR over all pixels before rounding to levels.

        A prediction that is not finite gives a black pixel, and NaN for the PSNR.
        """
        n_pixels, tile = self.height * self.width, _PIXELS_PER_TILE[self._device.type]
        levels = np.empty((n_pixels, self.n_channels), self._level_dtype)
        total_error = 0.0
        for start in trange(0, n_pixels, tile, desc="Evaluating", unit="tile", delay=1):
            pixels = torch.arange(start, min(start + tile, n_pixels), device=self._device)
            values, squared_error = self._compare(predict, pixels)
            total_error += squared_error.item()
            levels[start : start + tile] = (values.nan_to_num() * self._white).round().cpu().numpy()
        return levels.reshape(self._values.shape), _psnr(total_error / levels.size)

    def _compare(
        self, predict: Predictor, pixels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Clamped predictions at the centres of row-major `pixels`, and their squared error."""
        x = (pixels % self.width + 0.5) / self.width
        y = (pixels // self.width + 0.5) / self.height
        values = predict(torch.stack([x, y], dim=1))
        # Clamping alone would hide an infinity.
        values = torch.where(values.isfinite(), values.clamp(0, 1), math.nan)
        errors = values - self._values.view(-1, self.n_channels)[pixels]
        return values, errors.square().sum(dtype=torch.float64)


def _psnr(mean_squared_error: float) -> float:
    if mean_squared_error < 10 ** (-MAX_PSNR / 10):
        return MAX_PSNR
    return -10 * math.log10(mean_squared_error)
