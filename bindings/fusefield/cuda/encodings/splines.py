"""Grids that only the general kernels of spline_grid.cuh serve, and products of those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar

from fusefield.cuda.encodings.grid import active_levels, gradient_source, grid_type, level_argument
from fusefield.cuda.encodings.grid_gradient import Source
from fusefield.cuda.encodings.tree import inputs_type
from fusefield.cuda.launch import Launch, Slot, Struct, ceil_div, template
from fusefield.cuda.planning.jobs import MAX_LEVELS_PER_LAUNCH, fill_array, in_launches
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace, dual_array
from fusefield.reference.grid import strides_of
from fusefield.specs.encoding import Composite, EncodingSpec, Leaf, Padded, map_leaves
from fusefield.specs.grid import MAX_DIMS, Grid, Level
from fusefield.specs.model import ModelSpec

_THREADS = 256
_MAX_FACTORS = 8  # whose features a thread holds at once
_MAX_LEVELS_OF_ALL_FACTORS = 32  # that a launch's arguments hold


@dataclass(frozen=True)
class GridProduct(Grid):
    """To an encoding's tree, one grid over the inputs of all its factors."""

    factors: tuple[Grid, ...] = ()

    @property
    def n_params(self) -> int:
        return sum(factor.n_params for factor in self.factors)


def with_products(spec: ModelSpec) -> ModelSpec:
    """The same model as the planners take it. Only a product's own features get planes."""
    # A stochastic grid's draws depend on the numbers of its features.
    tree = spec.encoding if spec.is_stochastic else _with_products(spec.encoding)
    if not any(isinstance(leaf, GridProduct) for leaf in tree.leaves):
        return spec
    end = 0

    def renumbered(leaf: Leaf) -> Leaf:
        nonlocal end
        if not isinstance(leaf, Grid):
            return leaf
        first = end + end % min(leaf.n_features_per_level, 2)
        end = first + leaf.width
        return leaf.shifted(0, first - leaf.levels[0].first_feature)

    return replace(spec, encoding=map_leaves(tree, renumbered))


def _with_products(node: EncodingSpec) -> EncodingSpec:
    if not isinstance(node, Composite):
        return node
    leaves = [child.leaf if isinstance(child, Padded) else child for child in node.children]
    grids = [leaf for leaf in leaves if isinstance(leaf, Grid) and not leaf.has_tcnn_form]
    shapes = {(grid.width, len(grid.levels), grid.interpolation) for grid in grids}
    is_whole = 1 < len(grids) == len(leaves) <= _MAX_FACTORS and len(shapes) == 1
    if node.reduction != "Product" or not is_whole:
        return replace(node, children=tuple(map(_with_products, node.children)))
    members = {field.name: getattr(grids[0], field.name) for field in fields(Grid)}
    members["inputs"] = tuple(sorted({index for grid in grids for index in grid.inputs}))
    return GridProduct(**members, factors=tuple(grids)).padded(node.width - grids[0].width)


def spline_type(spec: ModelSpec, grid: Grid, placement: str | None = None) -> str:
    placement = placement or ("AlignedCells" if grid.align_corners else "OffsetCells")
    return template("Spline", grid_type(spec, grid), placement)


def spline_level(spec: ModelSpec, grid: Grid, level: Level, plane_shift: int = 0) -> Struct:
    """A `SplineLevel`."""
    return level_argument(spec, level, plane_shift) | dict(
        scales=fill_array(grid.scales_of(level), MAX_DIMS),
        strides=fill_array(strides_of(grid, level), MAX_DIMS),
        planned_fade=float(level.fade * level.is_active),
        number=grid.levels.index(level),
    )


class SplineSource(Source):
    includes: ClassVar[tuple[str, ...]] = ("grids/spline_contributions.cuh",)

    @property
    def strip(self) -> int:
        return min(self.grid.n_features_per_level, 4 if self.has_derivatives else 8)

    @property
    def scatter_threads(self) -> int:
        """Four samples' cubic weights need twice the registers."""
        return super().scatter_threads // (2 if self.grid.interpolation == "Cubic" else 1)

    def grid_type(self, grid: Grid) -> str:
        return spline_type(self.work.spec, grid)

    def level(self, level: Level) -> Struct:
        return spline_level(self.work.spec, self.grid, level, self.plane_shift)


def gather(work: Workspace, grid: Grid) -> list[Launch]:
    """Fills the grid's feature planes, and their slopes if the pass has any."""
    planes = dict(x=SLOTS.x, features=work.features, slopes=work.slopes, n_samples=SLOTS.n_samples)
    sizes = dict(stride=work.capacity, n_planes=work.n_feature_planes)
    return [
        Launch(
            "product_gather",
            template("ProductGather", product, work.has_slopes),
            blocks,
            _THREADS,
            planes | sizes | dict(active=active_levels(grid, levels), tables=tables),
            starts_early=not work.is_large,
        )
        for product, levels, blocks, tables in _launches(work, grid, 0)
    ]


def curvature(
    work: Workspace, grid: Grid, upstream: Struct, plane_shift: int, planes: Slot
) -> list[Launch]:
    launches = []
    for product, levels, blocks, tables in _launches(work, grid, plane_shift):
        source = gradient_source(work, upstream, grid, levels)
        kernel = template("ProductCurvature", product)
        arguments: Struct = dict(source=source, curvatures=planes, tables=tables)
        launches.append(Launch("product_curvature", kernel, blocks, _THREADS, arguments))
        planes += 4 * work.capacity * len(grid.inputs) * len(levels)
    return launches


def sources(
    work: Workspace, grid: Grid, upstream: Struct, plane_shift: int
) -> tuple[list[Launch], list[Source]]:
    """Where the gradient of each factor comes from, after those launches."""
    if not isinstance(grid, GridProduct):
        return [], [SplineSource(work, grid, upstream, plane_shift)]
    n_planes, launches = len(grid.factors) * grid.width, []
    parts = [work.allocate_planes(n_planes) for _ in range(1 + work.is_dual)]
    for product, levels, blocks, tables in _launches(work, grid, plane_shift):
        offset = 4 * work.capacity * (levels[0].first_feature - grid.levels[0].first_feature)
        arguments: Struct = dict(
            source=gradient_source(work, upstream, grid, levels),
            planes=dual_array(*[each + offset for each in parts]),
            width=grid.width,
            tables=tables,
        )
        kernel = template("ProductGradient", product, work.real_type)
        launches.append(Launch("product_gradient", kernel, blocks, _THREADS, arguments))
    return launches, [
        SplineSource(work, each, dual_array(*parts), k * grid.width - each.levels[0].first_feature)
        for k, each in enumerate(grid.factors)
    ]


def _launches(
    work: Workspace, grid: Grid, plane_shift: int
) -> Iterator[tuple[str, Sequence[Level], tuple[int, int], Struct]]:
    """For each: the type of the `GridProduct`, its levels, its blocks and its `Tables`."""
    factors = grid.factors if isinstance(grid, GridProduct) else (grid,)
    n_features = grid.n_features_per_level
    per_lane = min(n_features, 4 if work.is_dual else 8)
    types = [spline_type(work.spec, factor) for factor in factors]
    product = template(
        "GridProduct", work.storage_type, inputs_type(grid), n_features, per_lane, *types
    )
    n_blocks = ceil_div(work.capacity * n_features // per_lane, _THREADS)
    most = min(MAX_LEVELS_PER_LAUNCH, _MAX_LEVELS_OF_ALL_FACTORS // len(factors))
    for numbers in in_launches(range(len(grid.levels)), most):
        levels = [grid.levels[i] for i in numbers]
        jobs: list[Struct] = [
            dict(
                first_feature=level.first_feature,
                first_upstream_plane=level.first_feature + plane_shift,
                factors=tuple(spline_level(work.spec, each, each.levels[i]) for each in factors),
            )
            for i, level in zip(numbers, levels, strict=True)
        ]
        tables = dict(params=SLOTS.params, jobs=fill_array(jobs, most))
        yield product, levels, (n_blocks, len(levels)), tables
