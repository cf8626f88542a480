"""The spacing and the axis of time that ImageJ and OME note in a microscope's TIFF."""

from typing import Any
from xml.etree import ElementTree

import numpy as np

from fusefield.tasks.geometry import Geometry

MICRONS = {"nm": 1e-3, "micron": 1.0, "mm": 1e3, "cm": 1e4, "meter": 1e6, "inch": 25400.0}
"""In each unit that we know."""
_SPELLINGS = {
    **dict.fromkeys(["um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", r"\u00B5m"], "micron"),
    "microns": "micron",
    "m": "meter",
    "in": "inch",
}
_SECONDS = {"ms": 1e-3, "msec": 1e-3, "min": 60, "h": 3600, "hour": 3600}
_FIRST_TURN_THAT_SWAPS = 5


def geometry_of(tiff: Any, part: Any, n_dims: int) -> Geometry | None:
    """None where there is no more to say than the array's shape does."""
    has_time = "T" in part.axes and part.shape[part.axes.index("T")] > 1
    axes = {3: "XY", 4: "XYT" if has_time else "XYZ", 5: "XYZT"}[n_dims]
    spacing, unit, seconds = [1.0, 1.0, 1.0], None, None
    if tiff.is_ome:
        spacing, unit, seconds = _of_ome(tiff.ome_metadata)
    elif tiff.is_imagej:
        spacing, unit, seconds = _of_imagej(tiff.imagej_metadata or {}, part.keyframe)
    if part.keyframe.tags.valueof("Orientation", 1) >= _FIRST_TURN_THAT_SWAPS:
        spacing[:2] = spacing[1::-1]
    is_stack = n_dims > 3 and (tiff.is_ome or tiff.is_imagej)
    is_calibrated = spacing != [1, 1, 1] or unit is not None
    if not (is_stack or is_calibrated or "T" in axes):
        return None
    affine = np.diag([*spacing, 1]).tolist() if is_calibrated else None
    return Geometry(axes, affine, unit, seconds if "T" in axes else None)


def _of_imagej(notes: dict[str, Any], page: Any) -> tuple[list[float], str | None, float | None]:
    spacing = [1 / (_positive(each) or 1) for each in page.resolution]
    spacing.append(_positive(notes.get("spacing")) or 1)
    unit = str(notes.get("unit", "")).strip()
    interval = _positive(notes.get("finterval"))
    seconds = interval and interval * _SECONDS.get(notes.get("tunit", ""), 1)
    return spacing, None if unit in ("", "pixel") else _SPELLINGS.get(unit, unit), seconds


def _of_ome(text: str) -> tuple[list[float], str | None, float | None]:
    try:
        pixels = ElementTree.fromstring(text).find(".//{*}Pixels")
    except ElementTree.ParseError:
        pixels = None  # tifffile then goes by the pages alone, too
    notes = {} if pixels is None else pixels.attrib
    sizes = [_positive(notes.get(f"PhysicalSize{axis}")) for axis in "XYZ"]
    units = [notes.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
    units = [_SPELLINGS.get(unit, unit) for unit in units]
    spacing = [
        size * MICRONS.get(unit, 1) / MICRONS.get(units[0], 1) if size else 1
        for size, unit in zip(sizes, units, strict=True)
    ]
    interval = _positive(notes.get("TimeIncrement"))
    seconds = interval and interval * _SECONDS.get(notes.get("TimeIncrementUnit", ""), 1)
    return spacing, units[0] if any(sizes) else None, seconds


def _positive(value: Any) -> float | None:
    try:
        return number if 0 < (number := abs(float(value))) < np.inf else None
    except (TypeError, ValueError):
        return None
