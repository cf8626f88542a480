"""The launches of a grid's parameter gradient. None uses a global atomic.

A level that fits in shared memory is summed there directly, if need be in two halves. A larger one
is first sorted by region. A small batch may sort all levels, or with small tables let each slice go
through all of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch

from fusefield.cuda.encodings.grid import (
    WHOLE_TABLE_THREADS,
    active_levels,
    gradient_source,
    grid_type,
    level_argument,
    shares_of_batch,
    table_alignment,
)
from fusefield.cuda.launch import Argument, Launch, Struct, ceil_div, template
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.jobs import MAX_LEVELS_PER_LAUNCH, NO_BLOCK, fill_array, in_launches
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace
from fusefield.cuda.updates.reduction import Partials, Reduction
from fusefield.reference.grid import XOR_FACTORS
from fusefield.specs.grid import BASES, Grid, Level

_MAX_SCRATCH_BYTES = 128  # what block_max needs
_THREADS = 512
_BIN_BLOCKS_PER_MULTIPROCESSOR = 2
_SCAN_THREADS = 1024
_MAX_SCAN_SEGMENTS = 2


@dataclass(frozen=True)
class Source:
    """What a grid's samples add to its tables: a `Contributions` of contributions.cuh."""

    work: Workspace
    grid: Grid
    upstream: Struct
    plane_shift: int  # from a feature's number to its upstream plane

    includes: ClassVar[tuple[str, ...]] = ()

    @property
    def real_type(self) -> str:
        return self.work.real_type

    @property
    def has_derivatives(self) -> bool:
        return self.work.is_dual

    @property
    def strip(self) -> int:
        """How many of an entry's features are sorted at once."""
        return self.grid.n_features_per_level

    @property
    def scatter_threads(self) -> int:
        return WHOLE_TABLE_THREADS

    def grid_type(self, grid: Grid) -> str:
        return grid_type(self.work.spec, grid)

    def level(self, level: Level) -> Struct:
        return level_argument(self.work.spec, level, self.plane_shift)

    def arguments(self, levels: Sequence[Level]) -> Struct:
        return gradient_source(self.work, self.upstream, self.grid, levels)


@dataclass(frozen=True)
class _Sums:
    """A class of exact_sums.cuh."""

    type: str
    bytes_per_sum: int
    per_slice: int

    def shared_bytes(self, n_sums: int) -> int:
        return _MAX_SCRATCH_BYTES + self.bytes_per_sum * 8 * ceil_div(n_sums, 8)

    @property
    def slice_bytes(self) -> int:
        return self.shared_bytes(self.per_slice)


def _sums(work: Workspace) -> _Sums:
    if work.dtype is torch.float32:
        return _Sums("SeparatelyScaledSums", 10, 4096)
    return _Sums("ExactSums", 6, 8192)


def parameter_gradient(source: Source, left: Reduction) -> tuple[list[Launch], Reduction]:
    """`left` is the reduction still to do. It comes back with more in it, or done and empty."""
    work, grid = source.work, source.grid
    if scan_pays(source) and len(left.partials) <= _MAX_SCAN_SEGMENTS:
        launches = []
        for levels in in_launches(grid.levels):
            launches.append(_scan(source, levels, left))
            left = Reduction(left.sink)
        return launches, left

    small = [level for level in grid.levels if _fits(work, level.n_entries)]
    if len(small) < len(grid.levels) and sorting_all_pays(work, grid):
        small = []
    large, halved = [level for level in grid.levels if level not in small], []
    if _halving_pays(source, large):
        large, halved = [], large
    launches = []
    for n_halves, scattered in ((1, small), (2, halved)):
        for levels in in_launches(scattered):
            launch, partials = _scatter(source, levels, n_halves)
            launches.append(launch)
            left = replace(left, partials=(*left.partials, *partials))
    if not large:
        return launches, left
    with work.temporarily():
        launches += _bin_and_accumulate(source, large, left)
    return launches, Reduction(left.sink)


def _fits(work: Workspace, n_sums: int) -> bool:
    return _sums(work).shared_bytes(n_sums) <= work.limits.shared_bytes


def _halving_pays(source: Source, levels: Sequence[Level]) -> bool:
    """Whether to sum their even and odd entries apart. Its launch must spare all the sorting."""
    work, grid = source.work, source.grid

    def sides_alternate(level: Level) -> bool:
        steps_are_odd = grid.hash in XOR_FACTORS if level.hashed else level.n_indexed_axes > 0
        return steps_are_odd and level.n_entries % 2 == 0

    return (
        work.capacity >= tuning.MIN_SAMPLES_TO_HALVE
        and type(source) is Source
        and _count_written_corners(source) > 1
        and all(sides_alternate(level) and _fits(work, level.n_entries // 2) for level in levels)
    )


def _slice_type(work: Workspace, grid: Grid, n_features: int) -> str:
    stride, alignment, sums = (
        grid.n_features_per_level,
        table_alignment(work.spec, grid),
        _sums(work),
    )
    alignment = alignment if n_features == stride else math.gcd(alignment, n_features)
    return template("Slice", n_features, stride, alignment, sums.per_slice // n_features, sums.type)


def _count_written_corners(source: Source) -> int:
    grid = source.grid
    if grid.stochastic_interpolation and not source.has_derivatives:
        return 1
    return math.prod(len(BASES[grid.interpolation]) for _ in grid.inputs)


def scan_pays(source: Source) -> bool:
    work, grid = source.work, source.grid
    if source.strip < grid.n_features_per_level:  # a thread would hold them all
        return False
    n_corners = work.capacity * _count_written_corners(source)
    fits_one_wave = grid.n_params <= _sums(work).per_slice * work.limits.n_multiprocessors
    return fits_one_wave and n_corners * grid.n_features_per_level <= tuning.MAX_SCAN_TERMS


def sorting_all_pays(work: Workspace, grid: Grid) -> bool:
    """Whether small levels should go with the large ones, and so spare their own launch."""
    return work.capacity <= tuning.MAX_SAMPLES_TO_SORT_ALL and all(
        level.n_entries >= tuning.MIN_SORTED_ENTRIES for level in grid.levels
    )


def _scan(source: Source, levels: Sequence[Level], left: Reduction) -> Launch:
    work, grid, n_features = source.work, source.grid, source.grid.n_features_per_level
    # Few lanes keep the blocks few, because each fills a multiprocessor.
    reduce_type, n_blocks, reduce_arguments = left.as_kernel(_SCAN_THREADS, _MAX_SCAN_SEGMENTS, 8)
    jobs: list[Struct] = []
    for level in levels:
        # Even a small level gets a few blocks, whose atomics then collide less.
        n_entries = min(4 * ceil_div(level.n_entries, 16), _sums(work).per_slice // n_features)
        jobs.append(dict(level=source.level(level), first_block=n_blocks, slice_entries=n_entries))
        n_blocks += ceil_div(level.n_entries, n_entries)
    jobs += [jobs[0] | dict(first_block=NO_BLOCK)] * (MAX_LEVELS_PER_LAUNCH - len(jobs))
    types = (
        source.grid_type(grid),
        source.real_type,
        _slice_type(work, grid, n_features),
        left.sink.type,
        reduce_type,
    )
    return Launch(
        "grid_scan",
        template("GridScan", *types),
        (n_blocks, 1),
        _SCAN_THREADS,
        dict(source=source.arguments(levels), jobs=tuple(jobs), reduce=reduce_arguments),
        _sums(work).slice_bytes,
        source.includes,
    )


def _scatter(
    source: Source, levels: Sequence[Level], n_halves: int
) -> tuple[Launch, list[Partials]]:
    work, grid, n_features = source.work, source.grid, source.grid.n_features_per_level
    n_rows = len(levels) * n_features * n_halves
    n_shares = shares_of_batch(work, n_rows, source.scatter_threads)
    partials = []
    jobs: list[Struct] = []
    for level in levels:
        n_params = level.n_entries * n_features
        sums = work.allocate(4 * n_shares * n_params)
        first_param = work.spec.n_network_params + level.first_param
        partials.append(Partials(sums, first_param, n_params, n_shares, n_features))
        jobs.append(dict(level=source.level(level), partials=sums))
    launch = Launch(
        "grid_scatter",
        template(
            "GridScatter", source.grid_type(grid), source.real_type, _sums(work).type, n_halves
        ),
        (n_shares, n_rows),
        source.scatter_threads,
        dict(source=source.arguments(levels), jobs=fill_array(jobs)),
        _sums(work).shared_bytes(max(level.n_entries for level in levels) // n_halves),
        source.includes,
    )
    return launch, partials


@dataclass(frozen=True)
class _Regions:
    """How a level is cut into slices and bins; see records.cuh."""

    n_entries: int
    slice_bits: int
    bin_bits: int

    @classmethod
    def of(cls, level: Level, max_slice_entries: int) -> _Regions:
        level_bits = (level.n_entries - 1).bit_length()
        # At least some 64 slices, so that no block gets much of a level's samples.
        slice_bits = min(max(level_bits - 7, 8), max_slice_entries.bit_length() - 1)
        # At most 512 bins, or a source would have only a few records for each. But a record needs
        # 11 of its 28 bits for the neighbour's share.
        return cls(level.n_entries, slice_bits, max(slice_bits, min(level_bits - 9, 17)))

    @property
    def n_slices(self) -> int:
        return ceil_div(self.n_entries, 2**self.slice_bits)

    @property
    def n_starts(self) -> int:
        return ceil_div(self.n_entries, 2**self.bin_bits) + 1


def _split_levels(n_resident: int, n_sources: int, n_levels: int) -> int:
    """Among how many blocks to deal a source's levels, so that the last wave is nearly full."""

    def duration(split: int) -> float:
        return ceil_div(n_sources * split, n_resident) * (ceil_div(n_levels, split) + 0.5)

    return min(range(1, n_levels + 1), key=duration)


def _bin_and_accumulate(source: Source, large: list[Level], left: Reduction) -> list[Launch]:
    """Also does what is `left`: first, before the large levels push its sums out of the cache."""
    work, grid, sink, n_features = source.work, source.grid, left.sink, source.strip
    pairs_per_sample = ceil_div(_count_written_corners(source), 2)
    group_size = min(pairs_per_sample, 4)
    n_values = 2 * n_features if source.has_derivatives else n_features
    record_bytes = 4 + 4 * ceil_div(n_values * work.dtype.itemsize, 4)
    # Up to 48 KB of records per block, and no more cells per thread than registers hold.
    n_pairs = 4096 if record_bytes <= 12 else 2048 if record_bytes <= 24 else 1024
    threads = min(_THREADS, n_pairs // group_size)
    units = min(n_pairs // (threads * group_size), 1 if source.has_derivatives else 4)
    n_pairs = threads * units * group_size
    samples_per_source = n_pairs // pairs_per_sample
    n_sources = ceil_div(work.capacity, samples_per_source)

    regions = {level: _Regions.of(level, _sums(work).per_slice // n_features) for level in large}
    n_starts = max(region.n_starts for region in regions.values())
    strips = range(0, grid.n_features_per_level, n_features)
    passes = [(levels, first) for levels in in_launches(large) for first in strips]
    n_runs = max(len(levels) for levels, _ in passes) * n_sources
    store: Struct = dict(
        records=work.allocate(n_runs * 2 * n_pairs * record_bytes),
        starts=work.allocate(n_runs * n_starts * 2),
        infos=work.allocate(n_runs * 4),
        max_sources=n_sources,
        max_starts=n_starts,
    )
    n_counters = 128 * ceil_div(n_starts, 128)
    # Merging needs fewer threads than samples, and a thread's registers for all of a cell's sums.
    merges = units > 1 and 1 < _count_written_corners(source) <= 8 and n_features <= 4
    counter_bytes = _MAX_SCRATCH_BYTES + 8 * n_counters + 2 * threads * merges
    # Other hashes scatter neighbours, so that every pair becomes two records.
    n_wanted = n_pairs + n_pairs // 8 if grid.hash == "CoherentPrime" else 2 * n_pairs
    room = max(work.limits.shared_bytes - counter_bytes, 0)
    n_staged = min(n_wanted, room // record_bytes // 4 * 4)
    shared_bytes = counter_bytes + n_staged * record_bytes
    n_resident = work.limits.resident_blocks(shared_bytes, _BIN_BLOCKS_PER_MULTIPROCESSOR)
    storage = "float" if work.dtype is torch.float32 else "half"  # records are scaled to fit
    of_a_strip = source.grid_type(replace(grid, n_features_per_level=n_features))
    bin_types = storage, of_a_strip, source.real_type, threads, units, merges
    record_type = storage, n_features, "Dual" if source.has_derivatives else "float"
    slice_type = _slice_type(work, grid, n_features)
    accumulate_kernel = template("GridAccumulate", *record_type, slice_type, sink.type, merges)

    def jobs(
        levels: Sequence[Level], first: int, argument_of: Callable[[Level], Struct]
    ) -> Argument:
        found: list[Struct] = []
        for level in levels:
            argument = argument_of(level) | dict(
                first_param=work.spec.n_network_params + level.first_param + first,
                first_upstream_plane=level.first_feature + source.plane_shift + first,
            )
            bits = dict(bin_bits=regions[level].bin_bits, slice_bits=regions[level].slice_bits)
            found.append(dict(level=argument, **bits))
        return fill_array(found)

    is_lent = left.fits_in_another_launch
    launches = [] if is_lent else left.launches()
    for i, (levels, first) in enumerate(passes):
        lent = left if is_lent and i == 0 else Reduction(sink)
        reduce_type, n_blocks, reduce_arguments = lent.as_kernel(threads)
        n_reducing_rows = ceil_div(n_blocks, n_sources) if lent.partials else 0
        launches += [
            Launch(
                "grid_bin",
                template("GridBin", *bin_types, reduce_type),
                (n_sources, n_reducing_rows + _split_levels(n_resident, n_sources, len(levels))),
                threads,
                dict(
                    source=source.arguments(levels),
                    store=store,
                    n_counters=n_counters,
                    n_staged=n_staged,
                    n_reducing_rows=n_reducing_rows,
                    jobs=jobs(levels, first, source.level),
                    reduce=reduce_arguments,
                ),
                shared_bytes,
                source.includes,
                # After a kernel that left little L1 cache, an early start costs later ones more.
                starts_early=not (work.is_large or n_reducing_rows),
            ),
            Launch(
                "grid_accumulate",
                accumulate_kernel,
                (max(regions[level].n_slices for level in levels), len(levels)),
                _THREADS,
                dict(
                    n_samples=SLOTS.n_samples,
                    store=store,
                    samples_per_source=samples_per_source,
                    records_per_source=2 * n_pairs,
                    active=active_levels(grid, levels),
                    sink=sink.arguments,
                    jobs=jobs(levels, first, partial(level_argument, work.spec)),
                ),
                _sums(work).slice_bytes,
            ),
        ]
    return launches
