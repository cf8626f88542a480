"""Fit a field to an image file, and write the reconstruction and its metrics."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from fusefield import ConfigError, NetworkWithInputEncoding, Trainer, load_config
from fusefield.config.section import Section
from fusefield.tasks.devices import cpu_threads_for
from fusefield.tasks.image_field import ImageField
from fusefield.tasks.image_files import encode_png, read_picture
from fusefield.tasks.output_folder import prepare_folder, publish
from fusefield.tasks.training import train

RECONSTRUCTION_FILE = "reconstruction.png"
METRICS_FILE = "metrics.json"
SEED = 1337
# Fixed rather than timed, so that a run can be repeated. Two CPU cores take about half a minute.
DEFAULT_STEPS = {"cuda": 1000, "cpu": 400}
DEFAULT_BATCH = {"cuda": 2**18, "cpu": 2**13}

Status = Literal["finished", "interrupted", "diverged"]


@dataclass(frozen=True)
class Metrics:
    """The contents of metrics.json. JSON has no NaN, so None stands for one."""

    status: Status
    psnr: float | None
    loss: float | None
    steps: int
    batch: int
    seconds: float
    startup_seconds: float
    backend: str
    device: str


def fit_image(
    image_path: Path,
    config_path: Path,
    out: Path,
    device: torch.device,
    steps: int | None = None,
    batch: int | None = None,
) -> Metrics:
    steps = steps or DEFAULT_STEPS[device.type]
    batch = batch or DEFAULT_BATCH[device.type]
    picture = read_picture(image_path)
    field = ImageField(picture.levels, device)
    trainer = _build_trainer(config_path, field.n_channels, device)
    prepare_folder(out, [RECONSTRUCTION_FILE, METRICS_FILE], inputs=[image_path, config_path])

    batches = field.batches(batch, SEED)
    with cpu_threads_for(trainer.model.backend, batch):
        run = train(trainer, batches, steps, lambda: field.estimate_psnr(trainer.predict))
        levels, psnr = field.reconstruct(trainer.predict)

    status: Status = "interrupted" if run.interrupted else "finished"
    metrics = Metrics(
        status=status if math.isfinite(psnr) and math.isfinite(run.loss) else "diverged",
        psnr=psnr if math.isfinite(psnr) else None,
        loss=run.loss if math.isfinite(run.loss) else None,
        steps=run.steps,
        batch=batch,
        seconds=run.seconds,
        startup_seconds=run.startup_seconds,
        backend=trainer.model.backend,
        device=str(device),
    )
    png = encode_png(replace(picture, levels=levels))
    report = json.dumps(asdict(metrics), indent=2, allow_nan=False) + "\n"
    publish(out, {RECONSTRUCTION_FILE: png, METRICS_FILE: report.encode()})
    return metrics


def _build_trainer(config_path: Path, n_channels: int, device: torch.device) -> Trainer:
    config = load_config(config_path)
    names = ("encoding", "network", "loss", "optimizer")
    top_level = Section(config, "config")
    sections: list[Any] = [config[name] if name in top_level else {} for name in names]
    encoding, network, loss, optimizer = sections
    # A misspelt section would otherwise give way to the defaults unnoticed.
    top_level.warn_about_unknown_keys()
    try:
        model = NetworkWithInputEncoding(2, n_channels, encoding, network, seed=SEED)
        return Trainer(model.to(device), loss, optimizer)
    except ConfigError as error:
        raise ConfigError(f"{config_path}: {error}") from error
