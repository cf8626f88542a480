"""How a field's unit cube and unit values relate to the data's own coordinates and values.

x runs to the right, y down and z through the pages. Pixel (row, column) covers the square from
(column, row) to (column + 1, row + 1), and has its value at the centre of that.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from fusefield.tasks.data import Array, Header, Raster, Surface, Values, slab_slices
from fusefield.tasks.errors import TaskError
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.hole_map import HoleMap
from fusefield.tasks.readers.colours import has_levels

VALUE_SCALES = ("levels", "range", "log")
_UNIT = "unit cube"
_SAMPLES_FOR_KNEE = 2**16
_CUBE_AROUND_A_SURFACE = 1.125
# With distances in tenths of that cube, a relative loss turns absolute a thousandth of it away.
_UNIT_DISTANCE = 0.1


@dataclass(frozen=True)
class Scale:
    """Maps each column's [low, high] to [0, 1], after asinh(value / knee) if there is a knee.

    It works in float64, since map coordinates and time stamps differ only in their last digits.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    knee: float | None = None

    @staticmethod
    def up_to(high: tuple[float, ...]) -> Scale:
        return Scale((0.0,) * len(high), tuple(map(float, high)))

    @staticmethod
    def spanning(slabs: Iterable[Array], n_shared: int = 0) -> Scale:
        """NaN does not count. The first `n_shared` columns get one range."""
        least, most = np.fmin.reduce, np.fmax.reduce
        ends = [[(least(each), most(each)) for each in slab.T] for slab in slabs if len(slab)]
        lows, highs = np.array(ends, np.float64).transpose(2, 0, 1)
        low, high = least(lows), most(highs)
        if n_shared:
            low[:n_shared], high[:n_shared] = least(low[:n_shared]), most(high[:n_shared])
        low, high = np.nan_to_num(low), np.nan_to_num(high)  # of a column that is all holes
        scale = Scale(tuple(low.tolist()), tuple(high.tolist()))
        if not all(math.isfinite(b - a) for a, b in zip(scale.low, scale.high, strict=True)):
            raise TaskError(f"the data's range, {low.min():g} to {high.max():g}, is too wide")
        return scale

    def normalise(self, values: Array) -> Array:
        low, span = self.warped_range()
        unit: Array = (self._warp(values) - low) / np.where(span, span, 1)
        return unit.astype(np.float32)

    def restore(self, unit: Array) -> Array:
        low, span = self.warped_range()
        warped: Array = unit * span + low
        return warped if self.knee is None else np.sinh(warped) * self.knee

    def _warp(self, values: Array) -> Array:
        return values if self.knee is None else np.arcsinh(values / np.float64(self.knee))

    def warped_range(self) -> tuple[Array, Array]:
        low, high = self._warp(np.array([self.low, self.high], np.float64))
        return low, high - low


@dataclass(frozen=True)
class Domain:
    """All that a checkpoint must know of its data to be rendered without it."""

    kind: str
    coordinates: Scale
    values: Scale
    dtype: str
    suffix: str
    size: tuple[int, ...] | None = None
    """The pixels of a raster along x, y, z and time."""
    icc_profile: bytes | None = None
    header: Header = field(default_factory=dict)
    holes: HoleMap | None = None
    geometry: Geometry | None = None
    names: tuple[str, ...] = ()
    """Of a table's columns: the inputs, and then the targets."""

    @staticmethod
    def of(data: Values, value_scale: str) -> Domain:
        values = _value_scale(data, value_scale)
        if isinstance(data, Raster):
            return Domain(
                kind=data.kind,
                coordinates=Scale.up_to(data.size),
                values=values,
                dtype=data.values.dtype.name,
                suffix=data.suffix,
                size=data.size,
                icc_profile=data.icc_profile,
                header=data.header,
                holes=HoleMap.of(data, data.holes) if data.holes else None,
                geometry=data.geometry,
            )
        dtype = "float32" if data.targets.dtype.name in ("float16", "float32") else "float64"
        inputs = (data.inputs[rows][data.has_target(rows)] for rows in slab_slices(data.inputs))
        return Domain(
            data.kind, Scale.spanning(inputs), values, dtype, ".npy", names=tuple(data.names)
        )

    @staticmethod
    def around(surface: Surface) -> Domain:
        """A cube, so that distances are the same along all axes."""
        centre, side = surface.box.mean(axis=0), _CUBE_AROUND_A_SURFACE * surface.size
        low, high = (tuple((centre + sign * side / 2).tolist()) for sign in (-1, 1))
        distances = Scale.up_to((_UNIT_DISTANCE * side,))
        return Domain(surface.kind, Scale(low, high), distances, "float32", ".ply")

    @staticmethod
    def unit(n_inputs: int, n_outputs: int) -> Domain:
        """Of a checkpoint that a program saved by itself."""
        cube, values = (Scale.up_to((1,) * n) for n in (n_inputs, n_outputs))
        return Domain(_UNIT, cube, values, "float32", ".npy")

    @property
    def is_unit(self) -> bool:
        return self.kind == _UNIT

    @property
    def axes(self) -> str:
        return self.geometry.axes if self.geometry else "XYZT"[: len(self.coordinates.low)]

    def in_floats(self) -> Domain:
        return replace(self, dtype=np.promote_types(self.dtype, np.float32).name)

    def restore(self, unit: Array) -> Array:
        """Outputs of the field as values of the data's own type."""
        values = self.values.restore(unit)
        if np.dtype(self.dtype).kind != "f":
            # The largest 64-bit integers round to floats beyond their type.
            values = np.minimum(values.round(), np.nextafter(np.iinfo(self.dtype).max + 1.0, 0))
        return values.astype(self.dtype)

    def to_json(self) -> dict[str, Any]:
        profile = self.icc_profile and base64.b64encode(self.icc_profile).decode()
        return {**asdict(self), "icc_profile": profile or None}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Domain:
        coordinates, values = (
            Scale(tuple(stored[key]["low"]), tuple(stored[key]["high"]), stored[key]["knee"])
            for key in ("coordinates", "values")
        )
        size, profile = stored["size"], stored["icc_profile"]
        return Domain(
            stored["kind"],
            coordinates,
            values,
            np.dtype(stored["dtype"]).name,
            stored["suffix"],
            size and tuple(size),
            profile and base64.b64decode(profile),
            dict(stored.get("header", {})),
            HoleMap.from_json(stored["holes"]) if stored.get("holes") else None,
            Geometry(**stored["geometry"]) if stored.get("geometry") else None,
            tuple(stored.get("names", ())),
        )


def default_value_scale(data: Values) -> str:
    if isinstance(data, Raster) and data.is_radiance:
        return "log"
    is_picture = isinstance(data, Raster) and data.shows_light and has_levels(data.values)
    return "levels" if is_picture else "range"


def _value_scale(data: Values, name: str) -> Scale:
    values = data.values if isinstance(data, Raster) else data.targets
    n_channels = values.shape[-1]
    if name == "levels":
        if not has_levels(values):
            raise TaskError(
                f"data.values is 'levels', which needs uint8 or uint16, not {values.dtype.name};"
                " use 'range' or 'log'"
            )
        return Scale.up_to((np.iinfo(values.dtype).max,) * n_channels)
    # One range for red, green and blue keeps the colours.
    is_colour = isinstance(data, Raster) and data.shows_light and n_channels in (3, 4)
    scale = Scale.spanning(data.value_slabs(), n_shared=3 if is_colour else 0)
    return replace(scale, knee=_knee(data, values)) if name == "log" else scale


def _knee(data: Values, values: Array) -> float:
    """A typical magnitude: the scale is linear below it and logarithmic above."""
    random = np.random.default_rng(0)
    if data.holes:
        share = _SAMPLES_FOR_KNEE / (values.size - data.holes.n_values)
        known = (slab[~np.isnan(slab)] for slab in data.value_slabs())
        chosen = np.concatenate([each[random.random(len(each)) < share] for each in known])
    else:
        places = random.integers(values.size, size=_SAMPLES_FOR_KNEE)
        chosen = values[np.unravel_index(places, values.shape)]
    magnitudes = np.abs(chosen.astype(np.float64))
    return float(np.quantile(magnitudes[magnitudes > 0], 0.25)) if magnitudes.any() else 1.0
