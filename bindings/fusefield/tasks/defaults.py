"""The model and the loss that suit a run's data, where its settings leave them open."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from fusefield.config.files import load_config
from fusefield.config.section import Section
from fusefield.resources import DATA_DIR
from fusefield.specs.encoding_parser import OTYPES
from fusefield.specs.grid import GRID_TYPES, MAX_RESOLUTION, Grid, parse_grid
from fusefield.specs.sharing import Inputs, share_inputs
from fusefield.tasks.data import Raster, Samples, Values
from fusefield.tasks.variants import Config

_MAX_INPUTS_FOR_A_GRID = 3
_IMAGE_LEVEL_GROWTH = 1.65
_MIN_LEVELS, _MAX_LEVELS = 8, 16
_MAX_LOG2_TABLE = 20  # beyond it, Adam takes most of a CPU's step


def default_sections(data: Values) -> Config:
    """The grid has no scale yet, so that a setting may still give it either kind."""
    config = bundled_sections(data)
    config["loss"] = {"otype": "L2"}  # radiance is on a log scale, where this is relative already
    grid = config["encoding"]
    grid.pop("per_level_scale", None)
    grid.pop("max_resolution", None)
    if isinstance(data, Raster):
        longest = max(data.size)
        if min(data.size) < longest:  # so that cells have the pixels' shape
            grid["bounds"] = [[0] * data.n_inputs, [longest / side for side in data.size]]
        grid["base_resolution"] = min(grid["base_resolution"], max(longest // 8, 2))
        n_vertices = (longest + 1) ** data.n_inputs
        # A long strip uses few of its box's vertices, and a roomy hash table tells those apart.
        n_entries = min(n_vertices, 16 * math.prod(side + 1 for side in data.size))
        grid["log2_hashmap_size"] = min((n_entries - 1).bit_length(), _MAX_LOG2_TABLE)
        if data.kind == "image":
            n_levels = 1 + round(math.log(longest / grid["base_resolution"], _IMAGE_LEVEL_GROWTH))
            grid["n_levels"] = min(max(n_levels, _MIN_LEVELS), _MAX_LEVELS)
    return config


def surface_sections(resolution: int) -> Config:
    """For a mesh of that many cells a side. Its grid has no scale yet either."""
    config = load_config(DATA_DIR / "config_surface.json")
    grid = config["encoding"]
    del grid["max_resolution"]
    grid.pop("per_level_scale", None)
    # A surface touches about the square of a level's resolution.
    grid["log2_hashmap_size"] = min((4 * resolution**2 - 1).bit_length(), _MAX_LOG2_TABLE)
    return config


def set_surface_levels(encoding: Config, resolution: int) -> None:
    """As `set_finest_levels`."""
    _set_scales(encoding, 3, lambda grid: 2 * resolution)


def bundled_sections(data: Values) -> Config:
    """The bundled configuration for this kind of data."""
    if data.kind == "image":
        return load_config(DATA_DIR / "config_hash.json")
    if not isinstance(data, Raster) and data.n_inputs > _MAX_INPUTS_FOR_A_GRID:
        return load_config(DATA_DIR / "config_table.json")
    config = load_config(DATA_DIR / "config_volume.json")
    finest = max(data.size) if isinstance(data, Raster) else _supported_resolution(data)
    grid = config["encoding"]
    grid["max_resolution"] = max(finest, grid["base_resolution"])
    return config


def set_finest_levels(encoding: Config, data: Values) -> None:
    """Adds `max_resolution` to each grid that has neither that nor `per_level_scale`."""
    _set_scales(encoding, data.n_inputs, lambda grid: _finest_resolution(grid, data))


def _set_scales(encoding: Config, n_inputs: int, finest_of: Callable[[Grid], int]) -> None:
    for config, grid in unscaled_grids(encoding, n_inputs):
        config["max_resolution"] = max_resolution_for(grid, finest_of(grid))


def max_resolution_for(grid: Grid, finest: int) -> int | list[int]:
    """Axes that differ keep their proportions, and the longest gets `finest`."""
    base = grid.base_resolution
    longest = base if isinstance(base, int) else max(base)
    finest = min(max(finest * (len(grid.levels) > 1), longest), MAX_RESOLUTION)
    return finest if isinstance(base, int) else [round(each * finest / longest) for each in base]


def unscaled_grids(encoding: Config, n_inputs: int) -> list[tuple[Config, Grid]]:
    """Their parts of `encoding`, each with the grid that it would be if its levels did not grow."""

    def within(config: Config, section: Section, inputs: Inputs) -> Iterator[tuple[Config, Grid]]:
        otype = section.choice("otype", "OneBlob", OTYPES)
        if otype == "Composite":
            nested = section.children("nested")
            for child in zip(config["nested"], nested, share_inputs(nested, inputs), strict=True):
                if child[-1]:
                    yield from within(*child)
        elif otype == "Attention" and "nested" in section:
            yield from within(config["nested"], section.child("nested"), inputs)
        elif otype in GRID_TYPES and not {"per_level_scale", "max_resolution"} & set(config):
            flat = Section(config | {"per_level_scale": 1}, section.path)
            yield config, parse_grid(flat, otype, inputs, [], "fusefield")

    return list(within(encoding, Section(encoding, "encoding"), tuple(range(n_inputs))))


def _finest_resolution(grid: Grid, data: Values) -> int:
    lows, highs = grid.bounds or ([0] * len(grid.inputs), [1] * len(grid.inputs))
    sides = [high - low for low, high in zip(lows, highs, strict=True)]
    if not isinstance(data, Raster):
        return round(_supported_resolution(data) * max(sides))
    n_pixels = max(data.size[axis] * side for axis, side in zip(grid.inputs, sides, strict=True))
    # With one vertex more than pixels, each pixel's centre is a vertex. That is worth 4 dB.
    return round(n_pixels) + 1


def _supported_resolution(samples: Samples) -> int:
    """A finer grid would have cells without a sample, and guess between them."""
    n_samples = int(samples.has_target(slice(None)).sum())
    return round(math.pow(n_samples, 1 / samples.n_inputs) / 2)
