"""All that is checked before a run may touch its folder."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusefield.tasks import output_folder as files
from fusefield.tasks.errors import TaskError
from fusefield.tasks.experiment import Choices, Experiment, checksum, resolve
from fusefield.tasks.kinds import Reader
from fusefield.tasks.saved_runs import SavedRun
from fusefield.tasks.team import Team
from fusefield.tasks.variants import Variant, lineage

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

    def finished_metrics(self) -> Metrics | None:
        if self.saved and self.saved.progress.step == self.experiment.schedule.steps:
            with suppress(OSError, ValueError, KeyError, TypeError):
                metrics: Metrics = json.loads((self.folder / files.METRICS).read_bytes())
                if metrics["status"] == "finished":
                    return metrics
        return None

    def keeps_resolved(self) -> bool:
        """Whether it resumes a run from that run's own resolved.json, which then stays as it is."""
        path = self.folder / files.RESOLVED
        if self.if_exists != "resume" or path not in files.Inputs(_configurations(self.variant)):
            return False
        with suppress(OSError, ValueError):
            return bool(self.saved) or json.loads(path.read_bytes()) == self.experiment.to_json()
        return False


def saved_run_in(folder: Path, if_exists: files.IfExists) -> SavedRun | None:
    checkpoint = folder / files.CHECKPOINT
    resumes = if_exists == "resume" and checkpoint in files.results_in(folder)
    return SavedRun.read(checkpoint) if resumes else None


def plan_alone(
    variant: Variant, folder: Path, if_exists: files.IfExists, read: Reader, team: Team
) -> Plan:
    saved = team.by_leader(lambda: saved_run_in(folder, if_exists))
    plan = make_plan(variant, folder, if_exists, saved, Choices(), read, team)
    team.by_leader(lambda: check_folders([plan]))
    return plan


def make_plan(
    variant: Variant,
    folder: Path,
    if_exists: files.IfExists,
    saved: SavedRun | None,
    choices: Choices,
    read: Reader,
    team: Team,
) -> Plan:
    """A saved run's own choices come before `choices`."""
    if saved:
        choices, read = saved.choices, saved.reader(read)
    experiment, data = resolve(variant, read, team.device.type, choices)

    def check() -> None:
        if saved and (change := saved.first_change(experiment, checksum(data))):
            raise TaskError(
                f"cannot resume the run in {folder}: {change}; undo that, or start afresh in"
                " another --out or with --overwrite"
            )

    team.by_leader(check)
    return Plan(variant, experiment, folder, if_exists, saved)


def check_folders(plans: list[Plan]) -> files.Inputs:
    """Returns the inputs of all the runs, none of which may be among any run's results."""
    data = {path for plan in plans for path in plan.experiment.inputs}
    inputs = files.Inputs([*data, *_configurations(plans[0].variant)])
    for plan in plans:
        files.check_folder(plan.folder, plan.if_exists, inputs, plan.keeps_resolved())
    return inputs


def _configurations(variant: Variant) -> Iterable[Path]:
    return [path for path, _ in lineage(variant.source)] if variant.source else []
