"""Several runs in turn, and the table and plot that compare them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fusefield.tasks import output_folder as files
from fusefield.tasks import run
from fusefield.tasks.errors import TaskError
from fusefield.tasks.experiment import Choices
from fusefield.tasks.exporting.command import SWEPT_DTYPES, measure_exports, measured_exports
from fusefield.tasks.kinds import Reader
from fusefield.tasks.messages import tell
from fusefield.tasks.outdated_runs import mark_outdated, outdated_in
from fusefield.tasks.plans import Metrics, Plan, check_folders, make_plan, saved_run_in
from fusefield.tasks.saved_runs import SavedRun
from fusefield.tasks.stopping import catching_signals
from fusefield.tasks.sweep_table import write_table
from fusefield.tasks.team import Team
from fusefield.tasks.variants import Variant

_NOT_RUN: Metrics = {"status": "not run"}


@dataclass(frozen=True)
class Outcome:
    table: str
    statuses: list[str]
    signal_number: int


def run_sweep(
    variants: Sequence[Variant], folder: Path, if_exists: files.IfExists, read: Reader, team: Team
) -> Outcome:
    """Checks every run before the first starts. One that diverges does not stop the others."""
    plans = _plan(variants, folder, if_exists, read, team)
    with ExitStack() as stack:
        team.by_leader(lambda: stack.enter_context(files.claiming(folder)))
        stop = stack.enter_context(catching_signals(announce=team.leads))
        results = team.by_leader(lambda: list(map(_earlier_result, plans)))
        summary = _Summary(plans, results, folder, if_exists)
        try:
            for index, plan in enumerate(plans):
                if team.leads:
                    tell(f"run {index + 1} of {len(plans)}: {plan.variant.name}")
                results[index] = {"status": "unfinished"}  # what an error or a kill leaves
                result = run.execute(plan, read, team, stop, summary.begin)
                results[index] = result.metrics
                if team.leads and result.metrics["status"] == "diverged":
                    tell(f"the run diverged: {result.divergence}")
                if signal_number := team.largest(stop.signal_number):
                    stop.signal_number = signal_number
                    break
                if result.metrics["status"] == "finished":
                    arguments = plan.folder, result.metrics["psnr"], read, team.device
                    results[index] |= team.by_leader(partial(measure_exports, *arguments))
        except Exception:
            if summary.has_begun:
                with suppress(TaskError):  # the first error says more
                    summary.finish()
            raise
        table = team.by_leader(summary.finish)
    return Outcome(table, [metrics["status"] for metrics in results], stop.signal_number)


def _earlier_result(plan: Plan) -> Metrics:
    metrics = plan.finished_metrics()
    return metrics | measured_exports(plan.folder) if metrics else _NOT_RUN


def _plan(
    variants: Sequence[Variant], folder: Path, if_exists: files.IfExists, read: Reader, team: Team
) -> list[Plan]:
    def look() -> list[tuple[files.IfExists, SavedRun | None]]:
        outdated = outdated_in(folder) if if_exists == "resume" else set()
        modes = ["overwrite" if each.folder in outdated else if_exists for each in variants]
        return [
            (mode, saved_run_in(folder / each.folder, mode))
            for each, mode in zip(variants, modes, strict=True)
        ]

    found = list(zip(variants, team.by_leader(look), strict=True))
    choices = _shared_choices([(each, saved) for each, (_, saved) in found if saved])
    plans = [
        make_plan(each, folder / each.folder, mode, saved, choices, read, team)
        for each, (mode, saved) in found
    ]
    team.by_leader(lambda: files.check_folder(folder, if_exists, check_folders(plans)))
    return plans


def _shared_choices(begun: Sequence[tuple[Variant, SavedRun]]) -> Choices:
    """Later runs must be comparable with those, though the device or the release may differ."""
    choices = Choices()
    for variant, saved in begun:
        choices |= saved.choices.shared(variant.config())
    return choices


@dataclass
class _Summary:
    """The files in the sweep's own folder, which only the leader writes."""

    plans: Sequence[Plan]
    results: Sequence[Metrics]
    folder: Path
    if_exists: files.IfExists
    has_begun: bool = False

    def begin(self) -> None:
        """Called when a run is about to change its folder, and so outdates the table."""
        if not self.has_begun and self.if_exists == "overwrite":
            mark_outdated(self.folder, (plan.folder.name for plan in self.plans))
            files.clear(self.folder)
        self.has_begun = True
        write_table(self.plans, self.results, self.folder / files.SWEEP_TABLE)

    def finish(self) -> str:
        if self.if_exists == "overwrite" and not self.has_begun:
            raise TaskError(f"no run took a sound step, so {self.folder} is as it was")
        mark_outdated(self.folder)
        table = write_table(self.plans, self.results, self.folder / files.SWEEP_TABLE)
        _plot(self.plans, self.results, self.folder)
        return table


def _plot(plans: Sequence[Plan], results: Sequence[Metrics], folder: Path) -> None:
    from fusefield.tasks import plots  # matplotlib takes a second to import

    def exports(metrics: Metrics) -> list[tuple[int, float]]:
        found = [dtype for dtype in SWEPT_DTYPES if f"{dtype}_bytes" in metrics]
        return [(metrics[f"{dtype}_bytes"], metrics[f"{dtype}_psnr"]) for dtype in found]

    runs = [
        plots.SweptRun(plan.variant.name, run.read_history(plan.folder), exports(m), m["psnr"])
        for plan, m in zip(plans, results, strict=True)
        if m["status"] in ("finished", "interrupted")
    ]
    plots.sweep(runs, folder / files.SWEEP_PLOT)
