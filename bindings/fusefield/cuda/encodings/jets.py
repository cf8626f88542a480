"""The launches that take jets through an encoding, and their gradients back. See curve.cuh."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusefield.cuda.encodings import tree
from fusefield.cuda.encodings.grid import active_levels
from fusefield.cuda.encodings.grid_gradient import parameter_gradient
from fusefield.cuda.encodings.splines import SplineSource, spline_level, spline_type
from fusefield.cuda.launch import Launch, ceil_div, template
from fusefield.cuda.planning.jobs import fill_array, in_launches
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace, dual_array
from fusefield.cuda.updates.reduction import STORE_GRADIENT, Reduction
from fusefield.specs.grid import Grid

_THREADS = 256


@dataclass(frozen=True)
class Channels:
    n_inputs: int
    summed: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return 1 + self.n_inputs + bool(self.summed)

    @property
    def type(self) -> str:
        return template("Channels", self.n_inputs, template("InputList", *self.summed))

    def mask(self, grid: Grid) -> int:
        """Of the grid's axes that are summed."""
        return sum(1 << axis for axis, index in enumerate(grid.inputs) if index in self.summed)


@dataclass(frozen=True)
class JetSource(SplineSource):
    channels: Channels

    has_derivatives = True

    @property
    def real_type(self) -> str:
        sizes = len(self.grid.inputs), self.channels.count
        return template("JetGradient", *sizes, self.channels.mask(self.grid))

    @property
    def strip(self) -> int:
        return min(self.grid.n_features_per_level, 4 if len(self.grid.inputs) < 3 else 2)


def forward(work: Workspace, channels: Channels) -> list[Launch]:
    """The jets of the grids' features are `kept`, and those of the columns are the `outputs`."""
    spec, launches = work.spec, []
    sizes = dict(n_samples=SLOTS.n_samples, stride=work.capacity)
    for grid in spec.grids:
        types = work.storage_type, spline_type(spec, grid), channels.type, channels.mask(grid)
        n_blocks = ceil_div(work.capacity * ceil_div(grid.n_features_per_level, 4), _THREADS)
        for levels in in_launches(grid.levels):
            jobs = fill_array([spline_level(spec, grid, level) for level in levels])
            arguments = dict(x=SLOTS.x, params=SLOTS.params, jets=SLOTS.kept) | sizes
            launches.append(
                Launch(
                    "jets_gather",
                    template("JetsGather", *types),
                    (n_blocks, len(levels)),
                    _THREADS,
                    arguments | dict(active=active_levels(grid, levels), levels=jobs),
                )
            )
    storage = work.storage_type if spec.network else "float"
    encode = Launch(
        "jets_encode",
        template("JetsEncode", storage, _tree_type(work), channels.type),
        (ceil_div(work.capacity * spec.encoding.width, _THREADS), 1),
        _THREADS,
        dict(x=SLOTS.x, features=SLOTS.kept, columns=SLOTS.outputs) | sizes,
        includes=tree.ENCODING_HEADERS,
    )
    return [*launches, encode]


def backward(work: Workspace, channels: Channels) -> list[Launch]:
    """From the `upstream` gradients of the columns' jets to that of the tables."""
    n_features = work.spec.n_grid_features
    planes = work.allocate_planes(n_features * channels.count)
    tensors = dict(x=SLOTS.x, features=SLOTS.kept, upstream=SLOTS.upstream, gradients=planes)
    launches = [
        Launch(
            "jets_feature_gradient",
            template("JetsFeatureGradient", _tree_type(work), channels.type, n_features),
            (ceil_div(work.capacity * n_features, _THREADS), 1),
            _THREADS,
            tensors | dict(n_samples=SLOTS.n_samples, stride=work.capacity),
            includes=tree.ENCODING_HEADERS,
        )
    ]
    left = Reduction(STORE_GRADIENT)
    for grid in work.spec.grids:
        exact = replace(grid, stochastic_interpolation=False)
        more, left = parameter_gradient(
            JetSource(work, exact, dual_array(planes), 0, channels), left
        )
        launches += more
    return launches + left.launches()


def _tree_type(work: Workspace) -> str:
    def of_grid(grid: Grid) -> str:
        features = grid.levels[0].first_feature, grid.width
        return template("GridJets", tree.inputs_type(grid), *features)

    return tree.node_type(work.spec.encoding, of_grid)
