"""Multiresolution grids: the scale, size and indexing of each level."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from fusefield.config.section import Point, Section, to_float32
from fusefield.errors import ConfigError
from fusefield.specs.encoding import Leaf

MAX_DIMS = 7
MAX_LEVELS = 128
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
INTERPOLATIONS_WITH_KERNELS = ("Linear", "Nearest", "Smoothstep")
HASHES = ("CoherentPrime", "Prime", "ReversedPrime", "BaseConvert", "Rng")


@dataclass(frozen=True)
class Level:
    scale: float
    resolution: int
    n_entries: int
    hashed: bool
    n_indexed_axes: int  # how many leading axes count towards an index that is not hashed
    first_param: int  # among the parameters of the whole encoding
    first_feature: int  # among the features of all the encoding's grids
    is_active: bool = True  # if not, its features and its table's gradient are zero


@dataclass(frozen=True)
class Grid(Leaf):
    type: str
    n_features_per_level: int
    base_resolution: int
    per_level_scale: float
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
    # For a CUDA graph: an int32 on the GPU that leaves only so many levels active.
    live_count: Tensor | None = field(default=None, compare=False, repr=False)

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

    def with_active_levels(self, n_active: int, live_count: Tensor | None = None) -> Grid:
        levels = (replace(level, is_active=i < n_active) for i, level in enumerate(self.levels))
        return replace(self, levels=tuple(levels), live_count=live_count)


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
    if n_features not in (1, 2, 4, 8):
        raise section.error("n_features_per_level", "be 1, 2, 4 or 8")
    n_levels = _count_levels(section, n_features)
    base = section.integer("base_resolution", 16, 1)
    growth, scales = _growth_and_scales(section, kind, base, n_levels)
    log2_size = section.integer("log2_hashmap_size", 19, 0, 32)
    interpolation = section.choice("interpolation", "Linear", INTERPOLATIONS)
    max_entries = {"Hash": 2**log2_size, "Tiled": base**n_dims, "Dense": 2**31}[kind]

    levels = []
    first_param = earlier[-1].levels[0].first_param + earlier[-1].n_params if earlier else 0
    first_feature = earlier[-1].end_feature if earlier else 0
    first_feature += first_feature % min(n_features, 2)  # kernels store features in pairs
    for index, scale in enumerate(scales):
        if not -1 < scale < math.inf:
            raise section.error("per_level_scale", f"keep level {index}'s scale within float32")
        # A spline has all its four vertices in every cell, so that no side wraps to the other.
        resolution = math.ceil(scale) + (4 if interpolation == "Cubic" else 1)
        n_entries = min(uncapped_entries(resolution, n_dims), max_entries)
        rule = _indexing_of_release_1 if trained_with == "tcnn-1" else _indexing
        overflows, n_axes = rule(resolution, n_dims, n_entries)
        hashed = overflows and kind == "Hash"
        levels.append(
            Level(scale, resolution, n_entries, hashed, n_axes, first_param, first_feature)
        )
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

    is_stochastic = section.flag("stochastic_interpolation", False)
    if is_stochastic and interpolation == "Cubic":
        raise section.error("stochastic_interpolation", "be false with Cubic interpolation")

    return Grid(
        inputs=inputs,
        pad_value=0,
        type=kind,
        n_features_per_level=n_features,
        base_resolution=base,
        per_level_scale=growth,
        log2_hashmap_size=log2_size,
        interpolation=interpolation,
        hash=section.choice("hash", "CoherentPrime", HASHES),
        stochastic_interpolation=is_stochastic,
        fixed_point_pos=fixed_point,
        levels=tuple(levels),
        to_unit_cube=_map_to_unit_cube(section, *bounds) if bounds else None,
        bounds=bounds,
    )


def uncapped_entries(resolution: int, n_dims: int) -> int:
    """A level's size before a hash table or a tile caps it."""
    n_vertices: int = min(resolution**n_dims, 2**31)
    return n_vertices + -n_vertices % 8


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


def _indexing(resolution: int, n_dims: int, n_entries: int) -> tuple[bool, int]:
    """Whether the vertices outnumber the entries, and how many axes a linear index uses."""
    n_vertices: int = resolution**n_dims
    return n_vertices > n_entries, n_dims if n_vertices < 2**32 else 0


def _indexing_of_release_1(resolution: int, n_dims: int, n_entries: int) -> tuple[bool, int]:
    stride, n_axes = 1, 0
    while n_axes < n_dims and stride <= n_entries:
        stride, n_axes = stride * resolution % 2**32, n_axes + 1
    return stride > n_entries, n_axes


def _warn_about_constant_levels(path: str, levels: list[Level]) -> None:
    constant = [i for i, level in enumerate(levels) if not (level.hashed or level.n_indexed_axes)]
    if constant:
        warnings.warn(
            f"{path}: levels {constant[0]} to {constant[-1]} have 2^32 vertices or more and are not"
            " hashed, so each uses a single entry; lower n_levels or per_level_scale",
            stacklevel=1,
        )
