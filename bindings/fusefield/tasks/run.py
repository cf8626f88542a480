"""One run: from an experiment to a folder of results, which can be stopped and resumed."""

from __future__ import annotations

import importlib.metadata
import json
import math
import platform
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusefield import NetworkWithInputEncoding, Trainer
from fusefield.tasks import output_folder as files
from fusefield.tasks.data import Data, Raster
from fusefield.tasks.devices import cpu_threads_for
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError
from fusefield.tasks.experiment import (
    MODEL_SECTIONS,
    Experiment,
    Reader,
    checksum,
    naming,
    resolve,
)
from fusefield.tasks.messages import tell
from fusefield.tasks.saved_runs import SavedRun, load_trainer
from fusefield.tasks.stopping import StopRequest, catching_signals
from fusefield.tasks.targets import RasterTarget, SampleTarget, Target
from fusefield.tasks.team import Team
from fusefield.tasks.training import Progress, Record, train
from fusefield.tasks.variants import Variant
from fusefield.tasks.writers import write_text

Metrics = dict[str, Any]
"""The contents of metrics.json. JSON has no NaN, so None stands for one."""


@dataclass(frozen=True)
class Plan:
    """A run that has passed every check."""

    variant: Variant
    experiment: Experiment
    folder: Path
    if_exists: files.IfExists
    saved: SavedRun | None


def plan(
    variant: Variant, folder: Path, if_exists: files.IfExists, read: Reader, team: Team
) -> Plan:
    def look() -> SavedRun | None:
        checkpoint = folder / files.CHECKPOINT
        resumes = if_exists == "resume" and checkpoint in files.results_in(folder)
        return SavedRun.read(checkpoint) if resumes else None

    saved = team.by_leader(look)
    schedule = saved.experiment["schedule"] if saved else None
    experiment, data = resolve(variant, read, team.device.type, schedule)

    def check() -> None:
        inputs = [experiment.path, *filter(None, [variant.source])]
        files.check_folder(folder, if_exists, inputs)
        if saved and (change := saved.first_change(experiment, checksum(data))):
            raise TaskError(
                f"cannot resume the run in {folder}: {change}; undo that, or start afresh in"
                " another --out or with --overwrite"
            )

    team.by_leader(check)
    return Plan(variant, experiment, folder, if_exists, saved)


def run_alone(plan: Plan, read: Reader, team: Team) -> tuple[Metrics, int]:
    """The metrics, and the number of the signal that stopped the run, or zero."""
    with catching_signals(announce=team.leads) as stop:
        return execute(plan, read, team, stop), stop.signal_number


def execute(plan: Plan, read: Reader, team: Team, stop: StopRequest) -> Metrics:
    if metrics := team.by_leader(lambda: finished_metrics(plan)):
        if team.leads:
            tell(f"the run in {plan.folder} is already finished")
        return metrics
    experiment, data = resolve(
        plan.variant, read, team.device.type, asdict(plan.experiment.schedule)
    )
    if team.leads:
        tell(f"{experiment.path.name} holds {data}")
    with ExitStack() as stack:
        run = _Run(plan, data, team, stack)
        team.by_leader(lambda: stack.enter_context(files.claiming(plan.folder)))
        stack.enter_context(cpu_threads_for(run.trainer.model.backend, experiment.schedule.batch))
        schedule, seed = experiment.schedule, experiment.seed
        train(run.trainer, run.target, schedule, seed, run.progress, team, stop, run.report)
        return team.by_leader(run.finish)


def finished_metrics(plan: Plan) -> Metrics | None:
    if plan.saved and plan.saved.progress.step == plan.experiment.schedule.steps:
        with suppress(OSError, ValueError, KeyError, TypeError):
            metrics: Metrics = json.loads((plan.folder / files.METRICS).read_bytes())
            if metrics["status"] == "finished":
                return metrics
    return None


def read_history(folder: Path, last_step: float = math.inf) -> list[Record]:
    """A kill may have left records beyond the checkpoint, and half of one."""
    records = []
    with suppress(OSError, ValueError, KeyError, TypeError):
        for line in (folder / files.HISTORY).read_bytes().splitlines():
            record = json.loads(line)
            if record["step"] <= last_step:
                records.append({k: math.nan if v is None else v for k, v in record.items()})
    return records


class _Run:
    def __init__(self, plan: Plan, data: Data, team: Team, stack: ExitStack) -> None:
        self.plan, self.team, self._stack = plan, team, stack
        self.folder, self.experiment = plan.folder, plan.experiment
        self.target = _make_target(self.experiment, data, team.device)
        self.checksum = checksum(data)
        if plan.saved:
            self.trainer = load_trainer(self.folder / files.CHECKPOINT, team.device, team.group)
            self.progress = Progress(**asdict(plan.saved.progress))
            if team.leads:
                tell(f"resuming after step {self.progress.step}")
        else:
            sections = self.experiment.sections
            encoding, network, loss, optimizer = (sections[name] for name in MODEL_SECTIONS)
            with naming(plan.variant):
                model = NetworkWithInputEncoding(
                    data.n_inputs, data.n_outputs, encoding, network, self.experiment.seed
                )
                self.trainer = Trainer(model.to(team.device), loss, optimizer, team.group)
            self.progress = Progress()
        self.history = read_history(self.folder, self.progress.step)
        self._has_begun = False
        self._last_saved = time.monotonic()

    def report(self, record: Record) -> None:
        if not self.team.leads:
            return
        self._begin()
        self.history.append(record)
        with files.explaining_errors(self.folder):
            self._history_file.write(_as_json(record).encode())
        if time.monotonic() - self._last_saved >= self.experiment.schedule.checkpoint_seconds:
            self._save()

    def finish(self) -> Metrics:
        self._begin()
        self._save()
        progress, model = self.progress, self.trainer.model
        scores = self.target.evaluate(self.trainer.predict, self.folder / self.target.result_file)
        is_sound = math.isfinite(scores["psnr"]) and math.isfinite(progress.loss)
        status = "finished" if progress.step == self.experiment.schedule.steps else "interrupted"
        text = _as_json(
            {
                "status": status if is_sound and not progress.diverged else "diverged",
                **scores,
                "loss": progress.loss,
                "steps": progress.step,
                "skipped_steps": self.trainer.skipped_steps,
                "batch": self.experiment.schedule.batch,
                "seconds": progress.seconds,
                "startup_seconds": progress.startup_seconds,
                "parameters": model.params.numel(),
                "backend": model.backend,
                "device": str(self.team.device),
            },
            indent=2,
        )
        self._draw(scores["psnr"])
        write_text(self.folder / files.METRICS, text)  # last, because it marks the run as finished
        metrics: Metrics = json.loads(text)
        return metrics

    def _draw(self, psnr: float) -> None:
        from fusefield.tasks import comparisons, plots  # matplotlib takes a second to import

        plots.loss_curve(self.history, self.folder / files.LOSS_CURVE)
        comparisons.compare(self.target, self.trainer.predict, psnr, self.folder / files.COMPARISON)

    def _begin(self) -> None:
        """Called once a step has worked, so that a run which cannot start disturbs nothing."""
        if self._has_begun:
            return
        self._has_begun = True
        if self.plan.if_exists == "overwrite":
            files.clear(self.folder)
        elif not self.plan.saved:
            files.set_aside(self.folder)
        with files.explaining_errors(self.folder):
            (self.folder / files.METRICS).unlink(missing_ok=True)  # of the interrupted run
        write_text(self.folder / files.RESOLVED, _as_json(self.experiment.to_json(), indent=2))
        write_text(self.folder / files.VERSIONS, _as_json(_versions(self.team), indent=2))
        write_text(self.folder / files.HISTORY, "".join(map(_as_json, self.history)))
        with files.explaining_errors(self.folder):  # kept open, because a GPU idles during a report
            file = (self.folder / files.HISTORY).open("ab", buffering=0)
        self._history_file = self._stack.enter_context(file)

    def _save(self) -> None:
        if self.progress.diverged:  # the last sound checkpoint is worth more
            return
        saved = SavedRun(
            self.experiment.to_json(), self.target.domain, self.checksum, self.progress
        )
        with files.explaining_errors(self.folder):
            self.trainer.save(self.folder / files.CHECKPOINT, saved.to_metadata())
        self._last_saved = time.monotonic()


def _make_target(experiment: Experiment, data: Data, device: torch.device) -> Target:
    domain = Domain.of(data, experiment.values)
    if isinstance(data, Raster):
        return RasterTarget(data, domain, device)
    return SampleTarget(data, domain, device, experiment.held_out)


def _versions(team: Team) -> dict[str, Any]:
    try:
        version = importlib.metadata.version("fusefield")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that is not installed
        version = None
    on_gpu = team.device.type == "cuda"
    return {
        "fusefield": version,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "gpu": torch.cuda.get_device_name(team.device) if on_gpu else None,
        "threads": torch.get_num_threads(),
        "processes": team.size,
    }


def _as_json(values: dict[str, Any], indent: int | None = None) -> str:
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }
    return json.dumps(finite, indent=indent, ensure_ascii=False) + "\n"
