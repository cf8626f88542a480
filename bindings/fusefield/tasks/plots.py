"""Plots of training. Importing this imports matplotlib."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from fusefield.tasks.training import Record
from fusefield.tasks.writers import writing

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vP"
_DASHES = ("-", "--", ":", "-.")
_MAX_LEGEND_ENTRIES = len(COLOURS) * len(_DASHES)
_MAX_NAME_LENGTH = 120
_STYLE: Any = {
    "text.usetex": False,  # labels are not TeX, whatever the user's matplotlibrc says
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.offset_threshold": 3,
    "grid.color": "0.9",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
}


@dataclass(frozen=True)
class SweptRun:
    name: str
    history: Sequence[Record]
    exports: Sequence[tuple[int, float]]
    """The bytes and the PSNR in float16, and in int8."""
    psnr: float


@contextmanager
def drawing(
    path: Path, width: float, height: float, layout: Any = "constrained"
) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), dpi=150, layout=layout)
        yield figure
        with writing(path) as draft:
            figure.savefig(draft, format="png", pil_kwargs={"compress_level": 3})


def loss_curve(history: Sequence[Record], path: Path) -> None:
    with drawing(path, 9, 3.4) as figure:
        steps = [record["step"] for record in history]
        panels = figure.subplots(1, 2)
        for axes, key, label in zip(panels, ("loss", "psnr"), ("Loss", "PSNR (dB)"), strict=True):
            axes.plot(
                steps, [record[key] for record in history], color=COLOURS[0], marker=".", ms=3
            )
            axes.set(xlabel="Step", ylabel=label)
            axes.set_xlim(left=0)
            axes.grid()
        losses = [record["loss"] for record in history]
        if any(loss > 0 for loss in losses) and not any(loss < 0 for loss in losses):
            panels[0].set_yscale("log")


def sweep(runs: Sequence[SweptRun], path: Path) -> None:
    """Quality against time, and against size."""
    listed = sorted(runs, key=lambda run: -run.psnr)[:_MAX_LEGEND_ENTRIES]
    longest_name = max((len(_shortened(run.name)) for run in listed), default=0)
    with drawing(path, 9.6 + 0.075 * longest_name, max(4, 0.23 * len(listed))) as figure:
        by_time, by_size = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        names = {}
        for i, run in enumerate(runs):
            style: dict[str, Any] = {
                "color": COLOURS[i % len(COLOURS)],
                "marker": _MARKERS[i % len(_MARKERS)],
                "markeredgecolor": "white",
                "markersize": 8,
            }
            records = [record for record in run.history if record["seconds"] > 0]
            (line,) = by_time.plot(
                [record["seconds"] for record in records],
                [record["psnr"] for record in records],
                linestyle=_DASHES[i // len(COLOURS) % len(_DASHES)],
                markevery=[-1] if records else None,
                **style,
            )
            if run in listed:
                names[line] = _shortened(run.name)
            if run.exports:
                by_size.plot(*zip(*run.exports, strict=True), markevery=[0], linewidth=1, **style)
                hollow = {"markerfacecolor": "white", "markeredgecolor": style["color"]}
                by_size.plot(*run.exports[-1], **style | hollow | {"markersize": 6})
        by_time.set(title="Quality against time", xlabel="Training time (s)", ylabel="PSNR (dB)")
        by_size.set(title="Quality against size", xlabel="Exported bytes (float16; hollow: int8)")
        by_size.margins(x=0.12)
        for axes, labels in (
            (by_time, StrMethodFormatter("{x:g}")),
            (by_size, EngFormatter(sep="")),
        ):
            axes.grid()
            if any(len(line.get_xdata()) for line in axes.lines):
                _make_logarithmic(axes, labels)
        if listed:
            # As a label, a name would be hidden by a leading underscore, and typeset between $s.
            legend = figure.legend(list(names), [" "] * len(names), loc="outside right center")
            for text, name in zip(legend.get_texts(), names.values(), strict=True):
                text.set(text=name, parse_math=False)


def _shortened(name: str) -> str:
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half]}...{name[-half:]}"


def _make_logarithmic(axes: Any, labels: Any) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high < 4 * low:
        axes.set_xlim(low / 2, high * 2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.xaxis.set_major_formatter(labels)
    axes.xaxis.set_minor_formatter(NullFormatter())
