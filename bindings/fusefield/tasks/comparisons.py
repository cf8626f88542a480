"""Reference, fit and error side by side. Importing this imports matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import AsinhNorm, Normalize
from matplotlib.patches import Rectangle

from fusefield.tasks.data import Array, Raster
from fusefield.tasks.domain import Scale
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.inert_text import visible
from fusefield.tasks.lattice import POINTS_PER_TILE, Predictor
from fusefield.tasks.plots import COLOURS, drawing
from fusefield.tasks.targets import RasterTarget, SampleTarget, Target

_MAX_PIXELS_ACROSS = 768
_DETAIL_PIXELS = 240
_MAX_SAMPLES = 6000
_MAX_SAMPLES_IN_A_SLAB = 2500
_PANEL_INCHES = 3.4
_MAX_ASPECT = 4
_MAX_LABEL = 40
_HOLE_COLOUR = (0.65, 0.8, 0.9, 1.0)


class View(NamedTuple):
    """What one row of the figure shows."""

    name: str
    ranges: Sequence[range]
    """The pixels along each axis."""
    across: int = 0
    down: int = 1


def compare(target: Target, predict: Predictor, psnr: float, path: Path) -> None:
    fit = f"Fit, {psnr:.2f} dB" if math.isfinite(psnr) else "Fit, diverged"
    with np.errstate(all="ignore"):
        if isinstance(target, RasterTarget):
            _compare_rasters(target, predict, fit, path)
        elif isinstance(target, SampleTarget):
            _compare_samples(target, predict, fit, path)


def _compare_rasters(target: RasterTarget, predict: Predictor, title: str, path: Path) -> None:
    views, scale = _views(target.raster), target.domain.values
    planes = [_plane(target, predict, view) for view in views]
    is_colour = target.raster.shows_light and target.raster.n_outputs in (3, 4)
    errors = [_error(fit, reference) for reference, fit in planes]
    error_norm = _error_norm(np.concatenate([each.ravel() for each in errors]))
    value_norm = _value_norm(scale, np.concatenate([each[..., 0].ravel() for each, _ in planes]))

    # A few lamps would leave the rest of a high-dynamic-range picture dark.
    white = 1 if scale.knee is None else _quantile(planes[0][0][..., :3], 0.98)
    # A fourth channel may also be a measurement, such as infrared.
    n_shown = 3 if target.raster.header.get("extrasamples", [1])[-1:] == [0] else 4
    greys, heats = (colormaps[name].with_extremes(bad=_HOLE_COLOUR) for name in ("gray", "magma"))

    with drawing(path, 1, 1, layout=None) as figure:
        shapes = [_shown_shape(target.raster, view) for view in views]
        rows, (value_bar, error_bar) = _lay_out(figure, shapes, views[0].name)
        for row, (name, *_), plane, error in zip(rows, views, planes, errors, strict=True):
            for axes, unit in zip(row, plane, strict=False):
                if is_colour:
                    unit[..., :3] /= white
                    picture = np.nan_to_num(unit[..., :n_shown]).clip(0, 1)
                    picture[np.isnan(plane[0]).all(axis=-1)] = _HOLE_COLOUR[: picture.shape[-1]]
                    axes.imshow(picture)
                else:
                    values = axes.imshow(scale.restore(unit)[..., 0], cmap=greys, norm=value_norm)
            heat = row[2].imshow(error, cmap=heats, norm=error_norm)
            row[0].set_ylabel(name)
            for axes in row:
                axes.set(xticks=[], yticks=[], aspect="auto")
                axes.spines[:].set_visible(False)
        if target.raster.kind == "image" and len(views) > 1:
            rows[0][0].add_patch(_outline(views[1].ranges, within=views[0].ranges))
        for axes, text in zip(rows[0], ("Reference", title, "Error"), strict=True):
            axes.set_title(text)
        _error_bar(figure, heat, scale, cax=figure.add_axes(error_bar))
        if not is_colour:
            label = "Value" if target.raster.n_outputs == 1 else "First channel"
            _bar(figure, values, label, cax=figure.add_axes(value_bar))


def _lay_out(
    figure: Any, shapes: Sequence[tuple[float, float]], label: str
) -> tuple[list[list[Any]], list[Any]]:
    """Sizes `figure` for three panels of each shape, and returns them and two colour bars' boxes.

    matplotlib's own layouts misalign pictures of a fixed shape.
    """
    aspects = [min(max(rows / columns, 1 / _MAX_ASPECT), _MAX_ASPECT) for rows, columns in shapes]
    panel, gap = _PANEL_INCHES / max(1, *aspects) ** 0.4, 0.08
    left, top, bottom = 0.32 if label else gap, 0.34, 0.66
    width = left + 3 * (panel + gap)
    height = top + sum(panel * aspect + gap for aspect in aspects) + bottom
    figure.set_size_inches(width, height)

    def box(x: float, y: float, across: float, up: float) -> tuple[float, ...]:
        return x / width, y / height, across / width, up / height

    columns, rows, y = [left + i * (panel + gap) for i in range(3)], [], height - top
    for aspect in aspects:
        y -= panel * aspect
        rows.append([figure.add_axes(box(x, y, panel, panel * aspect)) for x in columns])
        y -= gap
    spans = ((columns[0], 2 * panel + gap), (columns[2], panel))
    return rows, [box(x + 0.2, y - 0.12, across - 0.4, 0.12) for x, across in spans]


def _views(raster: Raster) -> list[View]:
    size, geometry = raster.size, raster.geometry or Geometry("XYZT"[: raster.n_inputs])
    stride = math.ceil(max(size[: len(geometry.axes.removesuffix("T"))]) / _MAX_PIXELS_ACROSS)
    whole = [range(min(stride, length) // 2, length, stride) for length in size]

    def cut(across: int, down: int, places: dict[int, int]) -> View:
        ranges = [
            range(places[i], places[i] + 1) if i in places else whole[i] for i in range(len(size))
        ]
        # Doctors see the top of the head, or else the face, at the top.
        direction = geometry.matrix[:3, down]
        if geometry.space and np.abs(direction).argmax() > 0 and direction.max() > -direction.min():
            ranges[down] = ranges[down][::-1]
        name = ", ".join(f"{geometry.axes[i].lower()} = {at}" for i, at in sorted(places.items()))
        return View(name, ranges, across, down)

    middles = {axis: length // 2 for axis, length in enumerate(size)}
    if geometry.axes == "XYT" or (geometry.axes == "XYZT" and size[2] == 1):
        moments = sorted({0, size[-1] // 2, size[-1] - 1})
        return [cut(0, 1, {2: 0} | {len(size) - 1: moment}) for moment in moments]
    if len(size) > 2:
        planes = ((0, 1), (0, 2), (1, 2))
        return [
            cut(*axes, {i: at for i, at in middles.items() if i not in axes}) for axes in planes
        ]
    if stride == 1:
        return [View("", whole)]
    # Of the same shape as the whole, so that both rows have the same height.
    lengths = [max(1, length * _DETAIL_PIXELS // max(size)) for length in size]
    detail = [range((n - m) // 2, (n + m) // 2) for n, m in zip(size, lengths, strict=True)]
    return [View("Whole", whole), View(f"Centre, {lengths[0]} by {lengths[1]} pixels", detail)]


def _shown_shape(raster: Raster, view: View) -> tuple[float, float]:
    """Its height and width, which go by the spacing."""
    spacing = raster.geometry.spacing if raster.geometry else [1, 1, 1]
    height, width = (len(view.ranges[i]) * (spacing[i] or 1) for i in (view.down, view.across))
    return height, width


def _plane(target: RasterTarget, predict: Predictor, view: View) -> tuple[Array, Array]:
    """Unit values of the data and of the field, as (rows, columns, channels). Holes are NaN."""
    cells = np.ravel_multi_index(np.ix_(*view.ranges[::-1]), target.raster.size[::-1])
    cells = cells.reshape(len(view.ranges[view.down]), len(view.ranges[view.across]))
    references, fits = [], []
    for tile in torch.from_numpy(cells.ravel()).split(POINTS_PER_TILE[target.device.type]):
        points, reference = target.at(tile.to(target.device))
        references.append(reference)
        fits.append(target.limited(predict(points)).masked_fill(reference.isnan(), math.nan))
    reference, fit = (torch.cat(each).view(*cells.shape, -1).cpu() for each in (references, fits))
    return reference.numpy(), fit.numpy()


def _outline(detail: Sequence[range], within: Sequence[range]) -> Rectangle:
    (x, y), stride = detail, within[0].step
    corner = x.start / stride - 0.5, y.start / stride - 0.5
    return Rectangle(corner, len(x) / stride, len(y) / stride, fill=False, color=COLOURS[4])


def _compare_samples(target: SampleTarget, predict: Predictor, title: str, path: Path) -> None:
    """Shows one target over the first two inputs, at the held-out samples if any."""
    points, values = target.held_out or target.training
    column = int(values.isnan().all(dim=0).int().argmin())  # the first that has values
    names = [_as_label(name) for name in target.samples.names]
    label = names[points.shape[1] + column] if names else f"Target {column}"
    names = names or [f"Input {i}" for i in range(3)]
    has_value = ~values[:, column].isnan()
    points, values = points[has_value], values[has_value]
    which = "held-out samples" if target.held_out else "training samples"
    n_inputs, scale = points.shape[1], target.domain.values
    if n_inputs == 3:  # seen through the whole depth, near and far samples would mix
        distances = (points[:, 2] - points[:, 2].median()).abs()
        n_shown = min(max(len(points) // 8, min(len(points), 400)), _MAX_SAMPLES_IN_A_SLAB)
        shown = distances.argsort()[:n_shown]
        which += f", in a slab around the median of {names[2]}"
    else:
        shown = torch.arange(min(len(points), _MAX_SAMPLES), device=points.device)
    points, unit_reference = points[shown], values[shown].cpu().numpy()
    unit_fit = predict(points).nan_to_num(math.nan, math.nan, math.nan).cpu().numpy()
    inputs = target.domain.coordinates.restore(points.cpu().numpy())
    reference, fit = (scale.restore(each)[:, column] for each in (unit_reference, unit_fit))
    error = _error(unit_fit, unit_reference)
    dots: dict[str, Any] = {
        "s": min(max(40_000 / len(points), 6), 30 if n_inputs in (2, 3) else 12),
        "linewidths": 0,
    }

    with drawing(path, 3 * _PANEL_INCHES + 1, _PANEL_INCHES + 1.3) as figure:
        figure.suptitle(f"{label} at {len(points):,} {which}", fontsize=10, color="0.3")
        if n_inputs in (2, 3):
            panels = figure.subplots(1, 3, sharex=True, sharey=True)
            norm = _value_norm(scale, unit_reference[:, column], column)
            for axes, colours in zip(panels, (reference, fit), strict=False):
                shades = axes.scatter(*inputs.T[:2], c=colours, norm=norm, **dots)
            heat = panels[2].scatter(
                *inputs.T[:2], c=error, cmap="magma_r", norm=_error_norm(error), **dots
            )
            _bar(figure, shades, label, ax=panels[:2], shrink=0.9, aspect=45)
            _error_bar(figure, heat, scale, ax=panels[2], shrink=0.9, aspect=22)
            labels = [(names[0], names[1]), (names[0], ""), (names[0], "")]
        else:
            panels = figure.subplots(1, 3)
            # No picture shows more than three inputs, so those go by the reference's value.
            x, name = (inputs[:, 0], names[0]) if n_inputs == 1 else (reference, "Reference")
            if n_inputs == 1:
                panels[0].scatter(x, reference, color="0.3", **dots)
                panels[1].sharey(panels[0])
            else:
                panels[0].hist(reference, bins=40, color="0.5")
                panels[1].axline((reference[0],) * 2, slope=1, color="0.6", linewidth=1, zorder=0)
            panels[1].scatter(x, fit, color=COLOURS[0], **dots)
            panels[2].scatter(x, fit - reference, color=COLOURS[1], **dots)
            first = label if n_inputs == 1 else "Samples"
            labels = [(name, first), (name, "Fit"), (name, "Fit minus reference")]
        for axes, text, (x_label, y_label) in zip(
            panels, ("Reference", title, "Error"), labels, strict=True
        ):
            axes.set(title=text, xlabel=x_label, ylabel=y_label)
            axes.locator_params(nbins=4)


def _as_label(name: str) -> str:
    """matplotlib would typeset what is between two dollar signs."""
    return visible(name)[:_MAX_LABEL].replace("$", r"\$")


def _error(fit: Array, reference: Array) -> Array:
    """Over the channels that the reference has."""
    is_known = ~np.isnan(reference)
    squares = np.square(fit - reference).sum(axis=-1, where=is_known)
    percent: Array = 100 * np.sqrt(squares / is_known.sum(axis=-1))
    return percent


def _quantile(values: Array, share: float) -> float:
    """Of those that are finite, and 1 instead of nothing or zero."""
    finite = values[np.isfinite(values)]
    return (finite.size and float(np.quantile(finite, share))) or 1


def _error_norm(errors: Array) -> Normalize:
    return Normalize(0, _quantile(errors, 0.995))


def _value_norm(scale: Scale, unit: Array, channel: int = 0) -> Normalize:
    """Over what is shown, since a 16-bit scan may use a small part of its levels."""
    ends = np.nan_to_num([[np.fmin.reduce(unit)], [np.fmax.reduce(unit)]])
    low, high = scale.restore(ends)[:, channel]
    high = high if high > low else low + 1
    return Normalize(low, high) if scale.knee is None else AsinhNorm(scale.knee, low, high)


def _error_bar(figure: Any, colours: Any, scale: Scale, **place: Any) -> None:
    label = f"Error (% of the {'' if scale.knee is None else 'log '}range)"
    _bar(figure, colours, label, extend="max", **place)


def _bar(figure: Any, colours: Any, label: str, **place: Any) -> None:
    figure.colorbar(colours, label=label, orientation="horizontal", **place).outline.set_visible(
        False
    )
