"""Multiresolution grids: the scale, size and indexing of each level."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from torch import Tensor

from fusefield.config.section import Point, Section, to_float32
from fusefield.errors import ConfigError
from fusefield.specs.encoding import Leaf

MAX_DIMS = 7
MAX_CUBIC_DIMS = 5  # a sample then reads 1,024 vertices
MAX_LEVELS = 128
FEATURE_COUNTS = (1, 2, 4, 8, 16, 32)
MAX_RESOLUTION = 2**24  # of "max_resolution": float32 holds every integer up to here
GRID_TYPES = {"Grid": "Hash", "HashGrid": "Hash", "DenseGrid": "Dense", "TiledGrid": "Tiled"}
# The weight of each vertex along an axis, as the coefficients of 1, t, t^2 and t^3.
BASES = {
    "Linear": ((1, -1), (0, 1)),
    "Nearest": ((1,),),
    "Smoothstep": ((1, 0, -3, 2), (0, 0, 3, -2)),
    "Cubic": tuple(
        tuple(c / 6 for c in row)
        for row in ((1, -3, 3, -1), (4, 0, -6, 3), (1, 3, 3, -3), (0, 0, 0, 1))
    ),
}
INTERPOLATIONS = tuple(BASES)
HASHES = ("CoherentPrime", "Prime", "ReversedPrime", "BaseConvert", "Rng")

T = TypeVar("T")


@dataclass(frozen=True)
class Level:
    scale: float  # this and the resolution are the largest of any axis
    resolution: int
    n_entries: int
    hashed: bool
    n_indexed_axes: int  # how many leading axes count towards an index that is not hashed
    first_param: int  # among the parameters of the whole encoding
    first_feature: int  # among the features of all the encoding's grids
    is_active: bool = True  # if not, its features and its table's gradient are zero
    fade: float = 1.0  # the factor on its features while it is active
    axes: tuple[tuple[float, int], ...] | None = None  # each one's scale and resolution, if unlike


@dataclass(frozen=True)
class Grid(Leaf):
    type: str
    n_features_per_level: int
    base_resolution: int | tuple[int, ...]  # a tuple only if the axes differ
    per_level_scale: float | tuple[float, ...]
    log2_hashmap_size: int
    interpolation: str
    hash: str
    stochastic_interpolation: bool
    fixed_point_pos: bool
    levels: tuple[Level, ...]
    # For each axis, (low, factor): the grid sees (x - low) * factor, rounded twice in float32.
    to_unit_cube: tuple[tuple[float, float], ...] | None = None
    # The box's lowest and highest corner as given, which the factors no longer tell exactly.
    bounds: tuple[Point, Point] | None = field(default=None, compare=False)
    # For a CUDA graph: how many levels are active, on the GPU. See base/live_levels.py.
    live_count: Tensor | None = field(default=None, compare=False, repr=False)
    align_corners: bool = False
    fades: bool = False  # whether its active levels are counted by a real number

    @property
    def width(self) -> int:
        return len(self.levels) * self.n_features_per_level

    @property
    def alignment(self) -> int:
        return self.n_features_per_level

    @property
    def end_feature(self) -> int:
        return self.levels[0].first_feature + self.width

    @property
    def n_params(self) -> int:
        return self.n_features_per_level * sum(level.n_entries for level in self.levels)

    @property
    def has_tcnn_form(self) -> bool:
        """Whether tiny-cuda-nn could have built its tables and cells."""
        return not (
            self.n_features_per_level > 8
            or self.interpolation == "Cubic"
            or self.align_corners
            or self.fades
            or any(level.axes for level in self.levels)
        )

    def scales_of(self, level: Level) -> list[float]:
        return [s for s, _ in level.axes] if level.axes else [level.scale] * len(self.inputs)

    def resolutions_of(self, level: Level) -> list[int]:
        return [r for _, r in level.axes] if level.axes else [level.resolution] * len(self.inputs)

    def shifted(self, n_params: int, n_features: int) -> Grid:
        """The same at another place among an encoding's parameters and features."""
        levels = (
            replace(
                level,
                first_param=level.first_param + n_params,
                first_feature=level.first_feature + n_features,
            )
            for level in self.levels
        )
        return replace(self, levels=tuple(levels))

    def with_active_levels(self, n_active: float, live_count: Tensor | None = None) -> Grid:
        levels = (
            replace(level, is_active=i < n_active, fade=n_active - i if 0 < n_active - i < 1 else 1)
            for i, level in enumerate(self.levels)
        )
        fades = isinstance(n_active, float)
        return replace(self, levels=tuple(levels), live_count=live_count, fades=fades)


def parse_grid(
    section: Section, otype: str, inputs: tuple[int, ...], earlier: list[Grid], trained_with: str
) -> Grid:
    """`earlier` holds the grids of the same encoding whose parameters come first."""
    n_dims = len(inputs)
    if n_dims > MAX_DIMS:
        raise ConfigError(f"{section.path} has {n_dims} inputs, but a grid takes 1 to {MAX_DIMS}")
    kind = section.choice("type", GRID_TYPES[otype], ("Hash", "Dense", "Tiled", "Tile"))
    kind = "Tiled" if kind == "Tile" else kind
    n_features = section.integer("n_features_per_level", 2, -(2**31))
    if n_features not in FEATURE_COUNTS:
        raise section.error("n_features_per_level", "be 1, 2, 4, 8, 16 or 32")
    n_levels = _count_levels(section, n_features)
    interpolation = section.choice("interpolation", "Linear", INTERPOLATIONS)
    if interpolation == "Cubic" and n_dims > MAX_CUBIC_DIMS:
        raise section.error("interpolation", f"be another for more than {MAX_CUBIC_DIMS} inputs")
    is_aligned = section.flag("align_corners", False)
    axes = section.along_axes(("base_resolution", "per_level_scale", "max_resolution"), n_dims)
    bases, growths, scales_by_axis = zip(
        *(_parse_axis(axis, kind, n_levels, is_aligned) for axis in axes), strict=True
    )
    if min(growths) < 1 < max(growths):  # so that the levels are in order of size
        raise section.error("per_level_scale", "not grow along one axis and shrink along another")
    log2_size = section.integer("log2_hashmap_size", 19, 0, 32)
    max_entries = {"Hash": 2**log2_size, "Tiled": math.prod(bases), "Dense": 2**31}[kind]
    # A spline has all its four vertices in every cell, so that no side wraps to the other.
    n_outer_vertices = 4 - is_aligned if interpolation == "Cubic" else 1

    levels = []
    first_param = earlier[-1].levels[0].first_param + earlier[-1].n_params if earlier else 0
    first_feature = earlier[-1].end_feature if earlier else 0
    first_feature += first_feature % min(n_features, 2)  # kernels store features in pairs
    for scales in zip(*scales_by_axis, strict=True):
        resolutions = [math.ceil(scale) + n_outer_vertices for scale in scales]
        n_entries = min(uncapped_entries(resolutions), max_entries)
        rule = _indexing_of_release_1 if trained_with == "tcnn-1" else _indexing
        overflows, n_axes = rule(resolutions, n_entries)
        sizes = max(scales), max(resolutions), n_entries, overflows and kind == "Hash", n_axes
        unlike = tuple(zip(scales, resolutions, strict=True)) if len(set(scales)) > 1 else None
        levels.append(Level(*sizes, first_param, first_feature, axes=unlike))
        first_param += n_entries * n_features
        first_feature += n_features
    _warn_about_constant_levels(section.path, levels)
    # Only tiny-cuda-nn's JIT path honours this key.
    fixed_point = section.flag("fixed_point_pos", False) and trained_with not in (
        "tcnn-1",
        "tcnn-2",
    )
    bounds = section.corners("bounds", n_dims) if "bounds" in section else None
    if fixed_point and bounds:
        raise section.error("bounds", "be left out with fixed_point_pos")
    if fixed_point and is_aligned:
        raise section.error("align_corners", "be false with fixed_point_pos")

    is_stochastic = section.flag("stochastic_interpolation", False)
    if is_stochastic and interpolation == "Cubic":
        raise section.error("stochastic_interpolation", "be false with Cubic interpolation")

    return Grid(
        inputs=inputs,
        pad_value=0,
        type=kind,
        n_features_per_level=n_features,
        base_resolution=_one_if_alike(bases),
        per_level_scale=_one_if_alike(growths),
        log2_hashmap_size=log2_size,
        interpolation=interpolation,
        hash=section.choice("hash", "CoherentPrime", HASHES),
        stochastic_interpolation=is_stochastic,
        fixed_point_pos=fixed_point,
        levels=tuple(levels),
        to_unit_cube=_map_to_unit_cube(section, *bounds) if bounds else None,
        bounds=bounds,
        align_corners=is_aligned,
    )


def uncapped_entries(resolutions: Sequence[int]) -> int:
    """A level's size before a hash table or a tile caps it."""
    n_vertices = min(math.prod(resolutions), 2**31)
    return n_vertices + -n_vertices % 8


def _one_if_alike(values: tuple[T, ...]) -> T | tuple[T, ...]:
    return values if len(set(values)) > 1 else values[0]


def _parse_axis(
    section: Section, kind: str, n_levels: int, is_aligned: bool
) -> tuple[int, float, list[float]]:
    """Its base resolution, its growth, and its scale on each level."""
    base = section.integer("base_resolution", 16, 1 + is_aligned)
    growth, scales = _growth_and_scales(section, kind, base, n_levels)
    for index, scale in enumerate(scales):
        if not -1 < scale < math.inf:
            raise section.error("per_level_scale", f"keep level {index}'s scale within float32")
        if is_aligned and not 1 <= round(scale) < MAX_RESOLUTION:
            raise section.error("per_level_scale", f"give level {index} from 2 to 2^24 vertices")
    return base, growth, [float(round(scale)) for scale in scales] if is_aligned else scales


def _count_levels(section: Section, n_features: int) -> int:
    totals = [key for key in ("n_features", "n_grid_features") if key in section]
    if not totals:
        return section.integer("n_levels", 16, 1, MAX_LEVELS)
    if "n_levels" in section:
        raise section.error(totals[0], "be left out when n_levels is given")
    total = section.integer(totals[0], None, 1, MAX_LEVELS * n_features)
    if total % n_features:
        raise section.error(totals[0], f"be a multiple of n_features_per_level ({n_features})")
    return total // n_features


def _map_to_unit_cube(
    section: Section, lows: Point, highs: Point
) -> tuple[tuple[float, float], ...]:
    axes = []
    for low, high in zip(lows, highs, strict=True):
        if not 2.0**-100 < high - low < 2.0**100:
            raise section.error("bounds", "have sides between 2^-100 and 2^100 long")
        axes.append((low, to_float32(1 / (high - low))))
    return tuple(axes)


def _growth_and_scales(
    section: Section, kind: str, base: int, n_levels: int
) -> tuple[float, list[float]]:
    if "max_resolution" not in section:
        default = _growth_to_256(base, n_levels) if kind == "Dense" else 2.0
        growth = section.real("per_level_scale", default, above=0)
        return growth, [_level_scale(base, growth, index) for index in range(n_levels)]
    if "per_level_scale" in section:
        raise section.error("max_resolution", "be left out when per_level_scale is given")
    finest = section.integer("max_resolution", None, 1, MAX_RESOLUTION)
    if finest < base:
        raise section.error("max_resolution", f"be at least base_resolution ({base})")
    if n_levels == 1 and finest != base:
        raise section.error("max_resolution", f"equal base_resolution ({base}) in a single level")

    growth = to_float32((finest / base) ** (1 / max(n_levels - 1, 1)))
    while _level_scale(base, growth, n_levels - 1) > finest - 1:  # rounding would add a vertex
        growth = float(np.nextafter(np.float32(growth), np.float32(0)))
    scales = [_level_scale(base, growth, index) for index in range(n_levels)]
    if scales[-1] <= finest - 2:  # so fine that no float32 growth leads there
        scales[-1] = finest - 1.0
    return growth, scales


def _growth_to_256(base: int, n_levels: int) -> float:
    log_ratio = to_float32(math.log(to_float32(256 / base)))
    return to_float32(math.exp(to_float32(log_ratio / max(n_levels - 1, 1))))


def _level_scale(base: int, growth: float, index: int) -> float:
    # Each rounding matters: without them some levels get another size than tiny-cuda-nn's.
    exponent = to_float32(index * to_float32(math.log2(growth)))
    factor = to_float32(2.0 ** min(exponent, 128.0))
    return to_float32(to_float32(base * factor) - 1)


def _indexing(resolutions: Sequence[int], n_entries: int) -> tuple[bool, int]:
    """Whether the vertices outnumber the entries, and how many axes a linear index uses."""
    n_vertices = math.prod(resolutions)
    return n_vertices > n_entries, len(resolutions) if n_vertices < 2**32 else 0


def _indexing_of_release_1(resolutions: Sequence[int], n_entries: int) -> tuple[bool, int]:
    stride, n_axes = 1, 0
    while n_axes < len(resolutions) and stride <= n_entries:
        stride, n_axes = stride * resolutions[n_axes] % 2**32, n_axes + 1
    return stride > n_entries, n_axes


def _warn_about_constant_levels(path: str, levels: list[Level]) -> None:
    constant = [i for i, level in enumerate(levels) if not (level.hashed or level.n_indexed_axes)]
    if constant:
        warnings.warn(
            f"{path}: levels {constant[0]} to {constant[-1]} have 2^32 vertices or more and are not"
            " hashed, so each uses a single entry; lower n_levels or per_level_scale",
            stacklevel=1,
        )
