"""A capture as something to train on: batches of rays, and scores of held-out views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield import Trainer
from fusefield.radiance import RadianceField, ssim
from fusefield.tasks.capture_defaults import keys_already_checked
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.captures.reading import Capture
from fusefield.tasks.targets import Step, mixed_seed, psnr
from fusefield.tasks.team import Team
from fusefield.tasks.variants import Config
from fusefield.tasks.writers import write_raster

_PROBE_RAYS = 1024
# Drawing takes many small operations, which several steps share.
_RAYS_AT_ONCE, _MAX_STEPS_AT_ONCE = 2**21, 32

Renderer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def new_trainer(sections: Config, seed: int, team: Team) -> Trainer:
    with keys_already_checked():
        field = RadianceField(sections, seed).to(team.device)
    return Trainer(field, RadianceField.loss, sections["optimizer"], team.group)


@dataclass(frozen=True)
class ScoredView:
    name: str
    reference: Tensor
    fit: Tensor
    depth: Tensor
    """NaN where little is seen."""
    psnr: float
    ssim: float


class CaptureTarget:
    """Views are scored in sRGB over black or the backdrop, at the centres of their pixels."""

    result_file = "reconstruction.png"

    def __init__(self, capture: Capture, field: RadianceField, team: Team) -> None:
        self._field, self._team = field, team
        self._training, self._scored = (
            capture.training.to(team.device),
            capture.scored.to(team.device),
        )
        field.clear_between(self._training.cameras)
        self._probe = self._scored.draw(_PROBE_RAYS, torch.Generator(team.device).manual_seed(0))
        self.domain = Orbit.around(
            field.scene.centre, capture.training.cameras, capture.picture_size
        )
        self.views: list[ScoredView] = []

    def batches(self, batch: int, seed: int, first_step: int = 0) -> Iterator[Step]:
        """Each has rays for `batch` samples, and is the same on every process."""
        field, team = self._field, self._team
        n_rays = max(field.n_rays_for(batch), team.size)
        n_together = min(max(_RAYS_AT_ONCE // n_rays, 1), _MAX_STEPS_AT_ONCE)
        generator = torch.Generator(team.device)
        for first in itertools.count(first_step - first_step % n_together, n_together):
            generator.manual_seed(mixed_seed(seed + 1, first))
            drawn = (
                each.split(n_rays) for each in self._training.draw(n_together * n_rays, generator)
            )
            for step, rays in enumerate(zip(*drawn, strict=True), first):
                if step >= first_step:
                    torch.manual_seed(mixed_seed(seed, step))
                    field.prepare_step(step)
                    team.copy_from_leader(field.samples_per_ray)  # whose alone a checkpoint has
                    yield rays

    def probe_error(self, render: Renderer) -> Tensor:
        origins, directions, rgba = self._probe
        return (
            (render(origins, directions)[0].clamp(0, 1) - self._field.as_seen(rgba).clamp(0, 1))
            .square()
            .mean()
        )

    def evaluate(self, render: Renderer, path: Path) -> dict[str, Any]:
        """Writes the fitted views one below the other."""
        self.views = [self._score(render, view) for view in range(len(self._scored))]
        fits = [view.fit.nan_to_num().mul(255).round().byte() for view in self.views]
        width = max(fit.shape[1] for fit in fits)
        tiles = (pad(fit, (0, 0, 0, width - fit.shape[1])).view(-1, 3).numpy() for fit in fits)
        write_raster(path, (sum(map(len, fits)), width, 3), "uint8", tiles)
        scored = [view for view in self.views if not view.reference.isnan().all()]
        errors = [10 ** (-view.psnr / 10) for view in scored]
        return {
            "psnr": sum(view.psnr for view in scored) / len(scored),
            "ssim": sum(view.ssim for view in scored) / len(scored),
            "rmse": math.sqrt(sum(errors) / len(scored)),
            "views": [{"name": v.name, "psnr": v.psnr, "ssim": v.ssim} for v in scored],
        }

    def _score(self, render: Renderer, view: int) -> ScoredView:
        origins, directions = self._scored.cameras.rays_of_view(view)
        fit, opacity, depth = render(origins, directions)
        reference = self._field.as_seen(self._scored.picture(view)).where(
            directions.isfinite(), math.nan
        )
        fit, reference = fit.clamp(0, 1), reference.clamp(0, 1)
        error = float((fit - reference)[reference.isfinite()].square().mean())
        pictures = reference.cpu(), fit.cpu(), depth.where(opacity > 0.5, math.nan)[..., 0].cpu()
        return ScoredView(self._scored.names[view], *pictures, psnr(error), ssim(fit, reference))
