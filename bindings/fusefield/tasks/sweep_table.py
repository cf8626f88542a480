"""The table that compares a sweep's runs, as a file and as printed."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from fusefield.tasks.inert_text import as_cell, as_path_cell
from fusefield.tasks.messages import format_table
from fusefield.tasks.plans import Metrics, Plan
from fusefield.tasks.writers import write_text

# The columns that follow the sweep's axes, and how each is printed.
_COLUMNS = {
    "status": "",
    "psnr": ".2f",
    "rmse": ".3g",
    "steps": ",",
    "seconds": ".3f",
    "parameters": ",",
    "float16_bytes": ",",
    "float16_psnr": ".2f",
    "int8_bytes": ",",
    "int8_psnr": ".2f",
}
_OF_SURFACES = {"iou": ".4f", "max_distance": ".2%"}


def write_table(plans: Sequence[Plan], results: Sequence[Metrics], path: Path) -> str:
    """Returns the table to print."""
    axes = list(plans[0].variant.labels)
    columns = _COLUMNS | (_OF_SURFACES if any("iou" in each for each in results) else {})
    stored: list[list[object]] = [[*map(as_cell, axes), *columns, "folder"]]
    printed = [[*axes, *columns]]
    for plan, metrics in zip(plans, results, strict=True):
        if "seconds" in metrics:
            metrics = {**metrics, "seconds": metrics["seconds"] - metrics["startup_seconds"]}
        labels, values = plan.variant.labels.values(), [metrics.get(name) for name in columns]
        stored.append([*map(as_cell, labels), *values, as_path_cell(plan.folder.name)])
        cells = zip(values, columns.values(), strict=True)
        printed.append([*labels, *("" if v is None else format(v, style) for v, style in cells)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(stored)
    write_text(path, text.getvalue())
    return format_table(printed, n_text_columns=len(axes) + 1)
