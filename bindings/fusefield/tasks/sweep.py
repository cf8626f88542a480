"""Several runs in turn, and the table and plot that compare them."""

import csv
import io
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fusefield.tasks import output_folder as files
from fusefield.tasks import run
from fusefield.tasks.experiment import Reader
from fusefield.tasks.messages import format_table, tell
from fusefield.tasks.stopping import catching_signals
from fusefield.tasks.team import Team
from fusefield.tasks.variants import Variant
from fusefield.tasks.writers import write_text

# The columns that follow the sweep's axes, and how each is printed.
_COLUMNS = {
    "status": "",
    "psnr": ".2f",
    "rmse": ".3g",
    "steps": ",",
    "seconds": ".3f",
    "parameters": ",",
}


@dataclass(frozen=True)
class Outcome:
    table: str
    statuses: list[str]
    signal_number: int


def run_sweep(
    variants: Sequence[Variant], folder: Path, if_exists: files.IfExists, read: Reader, team: Team
) -> Outcome:
    """Checks every run before the first starts. One that diverges does not stop the others."""
    plans = [run.plan(each, folder / each.folder, if_exists, read, team) for each in variants]
    inputs = [plan.experiment.path for plan in plans]
    team.by_leader(lambda: files.check_folder(folder, if_exists, inputs))

    def claim() -> None:
        stack.enter_context(files.claiming(folder))
        if if_exists == "overwrite":  # or a later --resume would take old runs for new ones
            for each in (folder, *(plan.folder for plan in plans)):
                files.clear(each)

    with ExitStack() as stack:
        team.by_leader(claim)
        stop = stack.enter_context(catching_signals(announce=team.leads))
        results: list[run.Metrics] = []
        for number, plan in enumerate(plans, 1):
            if team.leads:
                tell(f"run {number} of {len(plans)}: {plan.variant.name}")
            results.append(run.execute(plan, read, team, stop))
            if signal_number := team.largest(stop.signal_number):
                stop.signal_number = signal_number
                break
        results += [{"status": "not run"}] * (len(plans) - len(results))
        table = team.by_leader(lambda: _summarise(plans, results, folder))
    return Outcome(table, [metrics["status"] for metrics in results], stop.signal_number)


def _summarise(plans: Sequence[run.Plan], results: Sequence[run.Metrics], folder: Path) -> str:
    axes = list(plans[0].variant.labels)
    stored, printed = [[*axes, *_COLUMNS, "folder"]], [[*axes, *_COLUMNS]]
    for plan, metrics in zip(plans, results, strict=True):
        if "seconds" in metrics:
            metrics = {**metrics, "seconds": metrics["seconds"] - metrics["startup_seconds"]}
        labels, values = plan.variant.labels.values(), [metrics.get(name) for name in _COLUMNS]
        stored.append([*labels, *("" if v is None else str(v) for v in values), plan.folder.name])
        cells = zip(values, _COLUMNS.values(), strict=True)
        printed.append([*labels, *("" if v is None else format(v, style) for v, style in cells)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(stored)
    write_text(folder / files.SWEEP_TABLE, text.getvalue())
    _plot(plans, results, folder)
    return format_table(printed, n_text_columns=len(axes) + 1)


def _plot(plans: Sequence[run.Plan], results: Sequence[run.Metrics], folder: Path) -> None:
    from fusefield.tasks import plots  # matplotlib takes a second to import

    runs = [
        plots.SweptRun(plan.variant.name, run.read_history(plan.folder), m["parameters"], m["psnr"])
        for plan, m in zip(plans, results, strict=True)
        if m["status"] in ("finished", "interrupted")
    ]
    plots.sweep(runs, folder / files.SWEEP_PLOT)
