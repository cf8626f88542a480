"""What all grid kernels share, and the launches that read tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusefield.cuda.encodings.tree import inputs_type
from fusefield.cuda.launch import (
    NULL,
    Argument,
    Int64,
    Launch,
    Slot,
    Struct,
    ceil_div,
    float_bits,
    template,
)
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.jobs import fill_array, in_launches
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace
from fusefield.reference.grid import CONVERSION_BASE, XOR_FACTORS
from fusefield.specs.grid import Grid, Level
from fusefield.specs.model import ModelSpec

_THREADS = 256
WHOLE_TABLE_THREADS = 1024


class Tables(NamedTuple):
    """How a kernel reads a grid: as what type, from which `Tables`, and with which headers."""

    grid_type: str
    argument: Argument = SLOTS.params
    includes: tuple[str, ...] = ()


def table_alignment(spec: ModelSpec, grid: Grid) -> int:
    """The widest vector of parameters that divides all of this grid's tables."""
    first = spec.n_network_params + grid.levels[0].first_param
    return math.gcd(
        4, first, *(level.n_entries * grid.n_features_per_level for level in grid.levels)
    )


def grid_type(spec: ModelSpec, grid: Grid) -> str:
    if grid.hash in XOR_FACTORS:
        hash_type = template("XorHash", *(f"{factor}u" for factor in XOR_FACTORS[grid.hash]))
    else:
        hash_type = (
            "RngHash" if grid.hash == "Rng" else template("BaseConvertHash", CONVERSION_BASE)
        )
    box = [float_bits(number) for axis in grid.to_unit_cube or () for number in axis]
    return template(
        "Grid",
        inputs_type(grid),
        template("Box", *box) if box else "UnitCube",
        grid.n_features_per_level,
        f"Interpolation::{grid.interpolation}",
        hash_type,
        grid.fixed_point_pos,
        grid.stochastic_interpolation,
        spec.n_inputs,
        table_alignment(spec, grid),
    )


def level_argument(spec: ModelSpec, level: Level, plane_shift: int = 0) -> Struct:
    """A `Level`. Its upstream gradients start `plane_shift` planes after its first feature."""
    return dict(
        scale=level.scale,
        resolution=level.resolution % 2**32,
        n_entries=level.n_entries,
        hashed=int(level.hashed),
        n_indexed_axes=level.n_indexed_axes,
        first_param=spec.n_network_params + level.first_param,
        first_feature=level.first_feature,
        first_upstream_plane=level.first_feature + plane_shift,
    )


def active_levels(grid: Grid, levels: Sequence[Level]) -> Struct:
    """An `ActiveLevels`. Launches take consecutive levels, as these are ordered by size."""
    count = NULL if grid.live_count is None else Int64(grid.live_count.data_ptr())
    n_active = sum(level.is_active for level in levels)
    return dict(of_grid=count, first=grid.levels.index(levels[0]), most=n_active)


def gradient_source(
    work: Workspace, upstream: Struct, grid: Grid, levels: Sequence[Level]
) -> Struct:
    """A `GradientSource`."""
    return dict(
        x=work.inputs,
        upstream=upstream,
        n_samples=SLOTS.n_samples,
        seed=SLOTS.seed,
        stride=work.capacity,
        active=active_levels(grid, levels),
    )


def table_bytes(work: Workspace, grid: Grid, level: Level) -> int:
    return level.n_entries * grid.n_features_per_level * work.dtype.itemsize


def fits_in_cache(work: Workspace, grid: Grid, levels: Sequence[Level]) -> bool:
    """Whether these levels' float32 tables stay in L2 while samples stream through it."""
    n_bytes = 4 * grid.n_features_per_level * sum(level.n_entries for level in levels)
    return n_bytes <= work.limits.cache_bytes * tuning.CACHE_SHARE_OF_TABLES


def staged_levels(work: Workspace, grid: Grid) -> list[Level]:
    """Those that are worth copying to shared memory before they are looked up."""
    room = work.limits.shared_bytes
    staged = [level for level in grid.levels if table_bytes(work, grid, level) <= room]
    if all(table_bytes(work, grid, each) * tuning.MIN_STAGED_SHARE <= room for each in grid.levels):
        staged = list(grid.levels)
    pays = not work.has_slopes and work.capacity * len(staged) >= tuning.MIN_LOOKUPS_TO_STAGE
    return staged if pays else []


def gather(
    work: Workspace, grid: Grid, for_training: bool, tables: Tables | None = None
) -> list[Launch]:
    """Fills the grid's feature planes, and their slopes if the pass has any."""
    tables = tables or Tables(grid_type(work.spec, grid))
    types = work.storage_type, tables.grid_type

    def jobs(levels: Sequence[Level]) -> Struct:
        arguments = [level_argument(work.spec, level) for level in levels]
        return dict(active=active_levels(grid, levels), levels=fill_array(arguments))

    tensors = dict(x=SLOTS.x, params=tables.argument, features=work.features)
    sizes = dict(n_samples=SLOTS.n_samples, stride=work.capacity)
    staged = staged_levels(work, grid)
    launches = []
    for levels in in_launches(staged):
        n_shares = shares_of_batch(work, len(levels))
        largest = max(table_bytes(work, grid, level) for level in levels)
        room = work.limits.shared_bytes
        launches.append(
            Launch(
                "grid_gather_staged",
                template("GridGatherStaged", *types, room if largest > room else 0),
                (n_shares, len(levels)),
                WHOLE_TABLE_THREADS,
                tensors | sizes | jobs(levels),
                min(largest, room),
                tables.includes,
            )
        )
    lanes_per_sample = 1 if grid.interpolation == "Nearest" else 2
    values_per_sample = grid.n_features_per_level << len(grid.inputs) + work.has_slopes
    per_thread = 4 if values_per_sample <= 16 else 2 if values_per_sample <= 32 else 1
    n_blocks = ceil_div(work.capacity * lanes_per_sample, _THREADS * per_thread)
    kernel = template("GridGather", *types, per_thread, work.has_slopes)
    planes = dict(**tensors, slopes=work.slopes, **sizes, n_planes=work.n_feature_planes)
    for levels in in_launches([level for level in grid.levels if level not in staged]):
        n_together = 2 if len(levels) > 1 and fits_in_cache(work, grid, levels[-2:]) else 1
        launches.append(
            Launch(
                "grid_gather",
                kernel,
                (n_blocks * n_together, ceil_div(len(levels), n_together)),
                _THREADS,
                planes | dict(n_levels=len(levels), row_bits=n_together - 1) | jobs(levels),
                includes=tables.includes,
                # In training it follows a kernel that leaves little L1 cache.
                starts_early=not (for_training and work.is_large),
            )
        )
    return launches


def shares_of_batch(work: Workspace, n_jobs: int, threads: int = WHOLE_TABLE_THREADS) -> int:
    """Into how many blocks to split each job, if a thread takes four samples at a time."""
    most = ceil_div(work.capacity, 4 * threads)
    return max(1, min(work.limits.n_multiprocessors // n_jobs, most))


def curvature(
    work: Workspace, grid: Grid, upstream: Struct, plane_shift: int, planes: Slot
) -> list[Launch]:
    kernel = template("GridCurvature", work.storage_type, grid_type(work.spec, grid))
    launches = []
    for levels in in_launches(grid.levels):
        jobs = fill_array([level_argument(work.spec, level, plane_shift) for level in levels])
        source = gradient_source(work, upstream, grid, levels)
        arguments = dict(source=source, params=SLOTS.params, curvatures=planes, levels=jobs)
        blocks = ceil_div(2 * work.capacity, _THREADS), len(levels)
        launches.append(Launch("grid_curvature", kernel, blocks, _THREADS, arguments))
        planes += 4 * work.capacity * len(grid.inputs) * len(levels)
    return launches
