"""How good a model is while its weights are being rounded."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusefield.radiance import RadianceField
from fusefield.tasks import lattice, output_folder
from fusefield.tasks.capture_target import CaptureTarget
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.captures.reading import Capture
from fusefield.tasks.data import Surface
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError
from fusefield.tasks.experiment import checksum, resolve
from fusefield.tasks.kinds import Reader
from fusefield.tasks.new_target import new_target
from fusefield.tasks.saved_runs import SavedRun
from fusefield.tasks.targets import psnr
from fusefield.tasks.team import Team
from fusefield.tasks.variants import Variant

_POINTS_TO_COMPARE = 2**16
_ASSUMED_PSNR = 50.0


@dataclass(frozen=True)
class Judge:
    """Both functions give the PSNR of the model as it is when they are called."""

    estimate: Callable[[], float]
    score: Callable[[], float]
    remark: Callable[[], str] = str
    """What else is worth telling of the model, to follow its PSNR."""


def judge_by_data(
    model: nn.Module, saved: SavedRun, path: Path | None, read: Reader, device: torch.device
) -> Judge:
    """As `fit` scored the run. `path` is where the data is now, if it has moved."""
    variant = Variant(saved.experiment, [("data.path", str(path))] if path else [])
    experiment, data = resolve(variant, saved.reader(read), device.type, saved.choices)
    if checksum(data) != saved.checksum:
        raise TaskError(f"{experiment.path} does not hold the data that the run was fitted to")
    predict = lattice.predictor_of(model)
    if not isinstance(data, Capture):
        target = new_target(data, experiment.reading, device)

        def overlap() -> str:
            return f", intersection over union {target.evaluate(predict, None)['iou']:.4f}"

        return Judge(
            lambda: psnr(float(target.probe_error(predict))),
            lambda: target.evaluate(predict, None)["psnr"],
            overlap if isinstance(data, Surface) else str,
        )
    assert isinstance(model, RadianceField)
    views = CaptureTarget(data, model, Team(device))

    def score() -> float:
        with tempfile.TemporaryDirectory() as folder:
            return float(views.evaluate(predict, Path(folder, views.result_file))["psnr"])

    return Judge(lambda: psnr(float(views.probe_error(predict))), score)


class Likeness:
    """Without the data, a model can still be compared with what it was."""

    def __init__(self, model: Any, domain: Domain | Orbit, device: torch.device) -> None:
        predict, generator = lattice.predictor_of(model), torch.Generator().manual_seed(0)
        self._outputs: Callable[[], Tensor]
        if isinstance(domain, Orbit):
            rays = [each.to(device) for each in domain.some_rays()]
            self._outputs = lambda: predict(*rays)[0].clamp(0, 1)
        else:
            shape = _POINTS_TO_COMPARE, model.n_input_dims
            points = torch.rand(shape, generator=generator).to(device)
            self._outputs = lambda: (
                lattice.clamped(predict(points)) if domain.size else predict(points)
            )
        self._before = self._outputs()
        # A program's own field may have any range.
        is_mapped = isinstance(domain, Orbit) or not domain.is_unit
        self._span = 1 if is_mapped else float(self._before.max() - self._before.min()) or 1

    def error(self) -> float:
        return float((self._outputs() - self._before).square().mean()) / self._span**2

    def judge(self, checkpoint: Path) -> Judge:
        """Rounding is unrelated to the fit's own error, so the two add up."""
        before = _ASSUMED_PSNR
        with suppress(OSError, ValueError, KeyError, TypeError):
            metrics = json.loads(checkpoint.with_name(output_folder.METRICS).read_bytes())
            before = float(metrics["psnr"])

        def score() -> float:
            return psnr(10 ** (-before / 10) + self.error())

        return Judge(score, score)
