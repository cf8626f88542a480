"""Held-out views beside their fits. Importing this imports matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps

from fusefield.tasks.capture_target import ScoredView
from fusefield.tasks.inert_text import visible
from fusefield.tasks.plots import drawing

_MAX_VIEWS = 8
_MAX_PIXELS_ACROSS = 600
_MAX_NAME_LENGTH = 22
_LARGEST_ERROR = 0.25


def compare_views(views: Sequence[ScoredView], path: Path) -> None:
    views = views[:: math.ceil(len(views) / _MAX_VIEWS)]
    aspect = min(max(view.fit.shape[0] / view.fit.shape[1] for view in views), 2)
    with drawing(path, 1.9 * len(views) + 0.4, 4 * 1.8 * aspect + 0.8) as figure:
        panels = figure.subplots(4, len(views), squeeze=False)
        for column, view in zip(panels.T, views, strict=True):
            stride = math.ceil(max(view.fit.shape) / _MAX_PIXELS_ACROSS)
            reference, fit, depth = (
                t[::stride, ::stride] for t in (view.reference, view.fit, view.depth)
            )
            error = (fit - reference).square().mean(-1).sqrt()
            column[0].imshow(reference.nan_to_num(0.5).numpy())
            column[1].imshow(fit.nan_to_num().numpy())
            column[2].imshow(error.numpy(), cmap="magma", vmin=0, vmax=_LARGEST_ERROR)
            column[3].imshow(depth.numpy(), cmap=colormaps["viridis_r"].with_extremes(bad="black"))
            column[0].set_title(
                visible(view.name)[-_MAX_NAME_LENGTH:], fontsize=9, parse_math=False
            )
            column[1].set_title(f"{view.psnr:.2f} dB, SSIM {view.ssim:.3f}", fontsize=9)
            for axes in column:
                axes.set(xticks=[], yticks=[])
                axes.spines[:].set_visible(False)
        labels = "Reference", "Fit", f"Error, up to {_LARGEST_ERROR:.0%}", "Depth"
        for axes, label in zip(panels[:, 0], labels, strict=True):
            axes.set_ylabel(label)
