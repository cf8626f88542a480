"""The order of a DICOM series' slices in space and time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fusefield.tasks.data import Array
from fusefield.tasks.geometry import Geometry

_SAME_PLACE_MM = 1e-3
_MAX_OFFSET = 0.1  # from an even spacing, as a share of it; positions are stored rounded
_MAX_FRAMES = 2**20
_TIME_TAGS = (
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "NominalCardiacTriggerDelayTime"),
    *("TriggerTime", "EchoTime", "AcquisitionNumber", "InstanceNumber"),
)
_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "FrameContentSequence", "CardiacSynchronizationSequence"),
)


@dataclass(frozen=True)
class Slice:
    path: Path
    frame: int
    form: tuple[object, ...]
    position: Array | None
    directions: Array | None
    """Along a row, and down a column."""
    spacing: tuple[float, float, float]
    """Between columns, rows and slices."""
    has_spacing: bool
    scale: tuple[float, float]
    moment: tuple[float, ...]
    seconds: float | None
    is_cine: bool

    def __str__(self) -> str:
        return f"frame {self.frame + 1} of {self.path.name}" if self.frame else self.path.name


def slices_of(path: Path, header: Any) -> list[Slice]:
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise ValueError("its slices are tiled as a Siemens mosaic; convert it to NIfTI first")
    n_frames = int(header.get("NumberOfFrames") or 1)
    if n_frames > _MAX_FRAMES:
        raise ValueError(f"it declares {n_frames:,} frames, and the limit is {_MAX_FRAMES:,}")
    return [_slice(path, header, frame) for frame in range(n_frames)]


def arrange(slices: Sequence[Slice]) -> tuple[Array, Geometry]:
    """The slices in an array whose axes are time and depth, as far as there are any."""
    first = slices[0]
    for each in slices:
        if each.form != first.form or not _are_parallel(each, first):
            raise ValueError(
                f"{first} and {each} differ in size or direction, so they form no volume; leave"
                " out localisers and other views"
            )
    by_time = sorted(slices, key=lambda each: each.moment)
    if first.directions is None or any(each.position is None for each in slices):
        axes = "XY" if len(slices) == 1 else "XYT" if first.is_cine else "XYZ"
        seconds = first.seconds if first.is_cine else None
        scaling = np.diag([*first.spacing, 1]).tolist() if first.has_spacing else None
        geometry = Geometry(axes, scaling, "mm" if scaling else None, seconds)
        return np.array(by_time if len(slices) > 1 else first), geometry
    normal = np.cross(*first.directions)
    layers = _layers(by_time, normal)
    positions = np.array([layer[0].position for layer in layers])
    affine = np.eye(4)
    affine[:3, :2] = first.directions.T * first.spacing[:2]
    affine[:3, 2] = _step(layers, positions) if len(layers) > 1 else normal * first.spacing[2]
    affine[:3, 3] = positions[0]
    table = np.array(layers).T
    if len(table) > 1:
        return table, Geometry.of_patient("XYZT", affine, first.seconds)
    axes = "XYZ" if len(layers) > 1 else "XY"
    return table[0] if len(layers) > 1 else np.array(first), Geometry.of_patient(axes, affine, None)


def _layers(slices: Sequence[Slice], normal: Array) -> list[list[Slice]]:
    """For each depth, the slices that lie there, in their given order."""
    depths = np.array([each.position for each in slices]) @ normal
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_PLACE_MM) + 1)
    layers = [[slices[i] for i in sorted(group)] for group in groups]
    fewest, most = min(layers, key=len), max(layers, key=len)
    if len(fewest) < len(most):
        raise ValueError(
            f"it has {len(most)} slices at the place of {most[0]}, but {len(fewest)} at"
            f" that of {fewest[0]}; some are missing, or belong to another scan"
        )
    return layers


def _step(layers: Sequence[Sequence[Slice]], positions: Array) -> Array:
    step: Array = (positions[-1] - positions[0]) / (len(positions) - 1)
    offsets = positions - positions[0] - np.arange(len(positions))[:, None] * step
    if np.linalg.norm(offsets, axis=1).max() > _MAX_OFFSET * np.linalg.norm(step):
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        widest = int(gaps.argmax())
        before, after = (layer[0] for layer in layers[widest : widest + 2])
        raise ValueError(
            f"its slices are unevenly spaced: {gaps[widest]:.4g} mm lie between {before} and"
            f" {after}, and {gaps.min():.4g} mm between others; add what is missing, or resample it"
        )
    return step


def _are_parallel(one: Slice, other: Slice) -> bool:
    if one.directions is None or other.directions is None:
        return one.directions is other.directions
    return np.allclose(one.directions, other.directions, atol=1e-3)


def _slice(path: Path, header: Any, frame: int) -> Slice:
    # An enhanced file has its tags in groups: a frame's own, or those that all frames share.
    own = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    places = [item for each in groups for name in _GROUPS for item in each.get(name) or ()]

    def numbers(name: str) -> Array | None:
        found = (place.get(name) for place in (*places, header))
        value = next((each for each in found if each is not None and each != ""), None)
        return None if value is None else np.array(value, np.float64).ravel()

    def number(name: str, default: float = 0) -> float:
        return default if (found := numbers(name)) is None else float(found[0])

    position, directions = numbers("ImagePositionPatient"), numbers("ImageOrientationPatient")
    directions = directions.reshape(2, 3) if directions is not None and directions.any() else None
    thickness = abs(number("SpacingBetweenSlices") or number("SliceThickness")) or 1
    is_cine = "FrameTime" in header or "FrameTimeVector" in header
    if position is not None and directions is not None and frame and not (own or is_cine):
        offsets = numbers("GridFrameOffsetVector")
        depth = frame * thickness if offsets is None else offsets[frame] - offsets[0]
        position = position + depth * np.cross(*directions)
    rows, columns = (1, 1) if (found := numbers("PixelSpacing")) is None else found
    milliseconds = number("FrameTime") or number("TemporalResolution") or number("RepetitionTime")
    is_triggered = "TriggerTime" in header and "FrameTime" not in header
    return Slice(
        path=path,
        frame=frame,
        form=(header.Rows, header.Columns, header.get("PhotometricInterpretation")),
        position=position,
        directions=directions,
        spacing=(float(columns) or 1, float(rows) or 1, thickness),
        has_spacing=found is not None,
        scale=(number("RescaleSlope") or number("DoseGridScaling", 1), number("RescaleIntercept")),
        moment=(*map(number, _TIME_TAGS), frame),
        seconds=None if is_triggered else milliseconds / 1000 or None,
        is_cine=is_cine,
    )
