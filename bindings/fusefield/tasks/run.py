"""One run: from an experiment to a folder of results, which can be stopped and resumed."""

from __future__ import annotations

import importlib.metadata
import json
import math
import platform
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusefield import NetworkWithInputEncoding, Trainer
from fusefield.base.nested import map_leaves
from fusefield.errors import StalledError
from fusefield.modules import Module
from fusefield.tasks import output_folder as files
from fusefield.tasks.capture_target import CaptureTarget, new_trainer
from fusefield.tasks.captures.reading import Capture
from fusefield.tasks.data import Data
from fusefield.tasks.devices import cpu_threads_for
from fusefield.tasks.experiment import Choices, checksum, naming, resolve
from fusefield.tasks.kinds import MODEL_SECTIONS, Reader
from fusefield.tasks.messages import tell
from fusefield.tasks.new_target import new_target
from fusefield.tasks.plans import Metrics, Plan
from fusefield.tasks.saved_runs import SavedRun, load_trainer, restore_trainer
from fusefield.tasks.stopping import StopRequest, catching_signals
from fusefield.tasks.surface_target import SurfaceTarget
from fusefield.tasks.targets import Target, psnr
from fusefield.tasks.team import Team
from fusefield.tasks.training import Progress, Record, train
from fusefield.tasks.writers import write_text


@dataclass(frozen=True)
class Result:
    metrics: Metrics
    divergence: str = ""
    """If the status is "diverged": why, and what to try."""


def run_alone(plan: Plan, read: Reader, team: Team) -> tuple[Result, int]:
    """Also returns the number of the signal that stopped the run, or zero."""
    with catching_signals(announce=team.leads) as stop:
        return execute(plan, read, team, stop), stop.signal_number


def execute(
    plan: Plan,
    read: Reader,
    team: Team,
    stop: StopRequest,
    before_writing: Callable[[], None] = lambda: None,
) -> Result:
    """The leader calls `before_writing` before it first changes the run's folder."""
    if metrics := team.by_leader(plan.finished_metrics):
        if team.leads:
            tell(f"the run in {plan.folder} is already finished")
        return Result(metrics)
    planned = plan.experiment
    choices = Choices.of(planned.to_json(), planned.model_follows_data)
    read = plan.saved.reader(read) if plan.saved else read
    experiment, data = resolve(plan.variant, read, team.device.type, choices)
    if team.leads:
        tell(f"{experiment.path.name or experiment.path} holds {data}")
        if (
            isinstance(data, Capture)
            and data.training.cameras.sizes.max() == planned.reading["max_side"]
        ):
            tell("no view is used at a larger size; --set data.max_side=N changes that")
    with ExitStack() as stack:
        run = _Run(plan, data, team, stack, before_writing)
        team.by_leader(lambda: stack.enter_context(files.claiming(plan.folder)))
        stack.enter_context(cpu_threads_for(run.backend, experiment.schedule.batch))
        schedule, seed, progress = experiment.schedule, experiment.seed, run.progress
        try:
            stall = train(run.trainer, run.target, schedule, seed, progress, team, stop, run.report)
        except Exception:
            run.rescue()
            raise
        return team.by_leader(lambda: run.finish(stall))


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
    def __init__(
        self,
        plan: Plan,
        data: Data | Capture,
        team: Team,
        stack: ExitStack,
        before_writing: Callable[[], None],
    ) -> None:
        self.plan, self.team = plan, team
        self._stack, self._before_writing = stack, before_writing
        self.folder, self.experiment = plan.folder, plan.experiment
        self.checksum = checksum(data)
        self.trainer, self.target = _prepare(plan, data, team)
        self.backend: str = next(
            m.backend for m in self.trainer.model.modules() if isinstance(m, Module)
        )
        self.progress = Progress(**asdict(plan.saved.progress)) if plan.saved else Progress()
        if plan.saved and team.leads:
            tell(f"resuming after step {self.progress.step}")
        self.history = read_history(self.folder, self.progress.step)
        self._has_begun = False
        self._saved_psnr = self._estimate() if plan.saved else -math.inf
        self._last_saved = time.monotonic()

    def report(self, record: Record) -> None:
        if not (self.team.leads and self._may_write()):
            return
        self._begin()
        self.history.append(record)
        with files.explaining_errors(self.folder):
            self._history_file.write(_as_json(record).encode())
        is_due = time.monotonic() - self._last_saved >= self.experiment.schedule.checkpoint_seconds
        if is_due and not self.progress.diverged:
            self._save(record["psnr"])

    def rescue(self) -> None:
        """After an error, such as lack of memory or the loss of another process."""
        first_step = self.plan.saved.progress.step if self.plan.saved else 0
        with suppress(Exception):  # the first error says more
            if self.team.leads and self.progress.step > first_step and self._may_write():
                self._begin()
                if self._save_if_sound():
                    tell(f"saved the fit after step {self.progress.step}; --resume carries on")

    def finish(self, stall: StalledError | None) -> Result:
        progress, model = self.progress, self.trainer.model
        divergence = str(stall or "") or (
            f"its loss or output is not finite at step {progress.step};"
            " try a lower optimizer.learning_rate"
        )
        if not self._may_write():
            return Result(
                {"status": "diverged", "steps": progress.step},
                f"{divergence} (the earlier run in {self.folder} is kept)",
            )
        self._begin()
        self._save_if_sound()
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
                "parameters": sum(each.numel() for each in model.parameters()),
                "backend": self.backend,
                "device": str(self.team.device),
            },
            indent=2,
        )
        self._draw(scores["psnr"])
        write_text(self.folder / files.METRICS, text)  # last, because it marks the run as finished
        return Result(json.loads(text), f"{divergence} (see {self.folder / files.METRICS})")

    def _draw(self, score: float) -> None:
        # matplotlib takes a second to import.
        from fusefield.tasks import capture_figure, comparisons, plots, surface_figure

        plots.loss_curve(self.history, self.folder / files.LOSS_CURVE)
        path = self.folder / files.COMPARISON
        if isinstance(self.target, CaptureTarget):
            capture_figure.compare_views(self.target.views, path)
        elif isinstance(self.target, SurfaceTarget):
            surface_figure.compare_surfaces(self.target, path)
        else:
            comparisons.compare(self.target, self.trainer.predict, score, path)

    def _may_write(self) -> bool:
        """Results are deleted only for a run that has taken a step and survived it."""
        if self._has_begun or self.plan.if_exists != "overwrite":
            return True
        has_stepped = self.trainer.skipped_steps < self.progress.step
        return (has_stepped and not self.progress.diverged) or not files.results_in(self.folder)

    def _begin(self) -> None:
        """Called once a step has worked, so that a run which cannot start disturbs nothing."""
        if self._has_begun:
            return
        self._before_writing()
        keeps_resolved = self.plan.keeps_resolved()
        if self.plan.if_exists == "overwrite":
            files.clear(self.folder)
        elif not self.plan.saved:
            files.set_aside(self.folder, keeps_resolved)
        with files.explaining_errors(self.folder):
            (self.folder / files.METRICS).unlink(missing_ok=True)  # of the interrupted run
        if not keeps_resolved:
            write_text(self.folder / files.RESOLVED, _as_json(self.experiment.to_json(), indent=2))
        write_text(self.folder / files.VERSIONS, _as_json(_versions(self.team), indent=2))
        write_text(self.folder / files.HISTORY, "".join(map(_as_json, self.history)))
        with files.explaining_errors(self.folder):  # kept open, because a GPU idles during a report
            file = (self.folder / files.HISTORY).open("ab", buffering=0)
        self._history_file = self._stack.enter_context(file)
        self._has_begun = True

    def _estimate(self) -> float:
        return psnr(self.target.probe_error(self.trainer.predict).item())

    def _save_if_sound(self) -> bool:
        """Skipped steps leave the parameters as they were, so a diverged run may be worth it."""
        estimate = self._estimate()
        is_sound = estimate >= (self._saved_psnr if self.progress.diverged else -math.inf)
        if is_sound:
            self._save(estimate)
        return is_sound

    def _save(self, estimate: float) -> None:
        experiment, domain = self.experiment, self.target.domain
        saved = SavedRun(
            experiment.to_json(),
            domain,
            self.checksum,
            self.progress,
            experiment.model_follows_data,
        )
        with files.explaining_errors(self.folder):
            self.trainer.save(self.folder / files.CHECKPOINT, saved.to_metadata())
        self._last_saved, self._saved_psnr = time.monotonic(), estimate


def _prepare(
    plan: Plan, data: Data | Capture, team: Team
) -> tuple[Trainer, Target | CaptureTarget]:
    experiment, checkpoint = plan.experiment, plan.folder / files.CHECKPOINT
    if isinstance(data, Capture):
        with naming(plan.variant):
            trainer = new_trainer(experiment.sections, experiment.seed, team)
        if plan.saved:
            restore_trainer(trainer, checkpoint)
        return trainer, CaptureTarget(data, trainer.model, team)
    target = new_target(data, experiment.reading, team.device)
    if plan.saved:
        return load_trainer(checkpoint, team.device, team.group), target
    encoding, network, loss, optimizer = (experiment.sections[name] for name in MODEL_SECTIONS)
    with naming(plan.variant):
        model = NetworkWithInputEncoding(
            data.n_inputs, data.n_outputs, encoding, network, experiment.seed
        )
        return Trainer(model.to(team.device), loss, optimizer, team.group), target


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
    def finite(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    text = json.dumps(map_leaves(finite, values), indent=indent, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode() + "\n"  # for names that are not UTF-8
