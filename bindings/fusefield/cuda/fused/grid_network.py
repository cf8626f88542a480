"""The launch of src/kernels/grid_network.cu: a grid and a small network in one kernel."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import torch

from fusefield.cuda.encodings import grid as grids
from fusefield.cuda.encodings.tree import encoding_type
from fusefield.cuda.fused import mlp_budget as budget
from fusefield.cuda.fused.mlp import shape_type
from fusefield.cuda.launch import CUDA_TYPES, NULL, Argument, Launch, Struct, ceil_div, template
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace

_THREADS = 1024
# What a thread's 64 registers hold.
_MAX_INPUTS = 16
_MAX_NEURONS = 32
_MAX_OUTPUTS = 16
_MAX_AXES = 3
_MAX_LEVELS = 8
_MAX_WEIGHTS = 2**13
_MAX_SHARED_BYTES = 2**17  # the rest is L1 cache for the other levels


class Network(NamedTuple):
    """The kernel's `Network`, its `Args`, and the shared memory that it takes."""

    type: str
    arguments: Struct
    shared_bytes: int
    includes: tuple[str, ...] = ()


def pays(work: Workspace) -> bool:
    spec, network = work.spec, work.spec.network
    if not (network and spec.grids) or work.has_slopes or work.keeps_activations:
        return False
    grid = spec.grids[0]
    return (
        work.capacity >= tuning.MIN_SAMPLES_FOR_ONE_KERNEL
        and spec.encoding.leaves == (grid,)
        and grid.has_tcnn_form
        and len(grid.inputs) <= _MAX_AXES
        and len(grid.levels) <= _MAX_LEVELS
        and network.n_inputs <= _MAX_INPUTS
        and network.n_neurons <= _MAX_NEURONS
        and network.n_outputs <= _MAX_OUTPUTS
        and network.n_weights <= _MAX_WEIGHTS
        and grids.fits_in_cache(work, grid, grid.levels)
        and len(grids.staged_levels(work, grid)) < len(grid.levels)
    )


def least_shared_bytes(work: Workspace, network: Network) -> int:
    """Without any staged level."""
    return network.shared_bytes + 2 * _THREADS * work.spec.encoding.width


def forward(work: Workspace, output_dtype: torch.dtype, features: Argument) -> Launch:
    """`features` is null, or the planes in which to keep them."""
    spec, network, (grid,) = work.spec, work.spec.network, work.spec.grids
    assert network
    kind = template(
        "FloatNetwork",
        shape_type(work.storage_type, network),
        encoding_type(spec, work.dtype),
        activation_type(network, network.activation),
        activation_type(network, network.output_activation),
        CUDA_TYPES[output_dtype],
    )
    n_bytes = 2 * network.n_weights + budget.bias_bytes(network)
    in_floats = Network(kind, dict(params=SLOTS.params, panels=NULL), n_bytes)
    return launch(work, grids.Tables(grids.grid_type(spec, grid)), in_floats, features)


def launch(work: Workspace, tables: grids.Tables, network: Network, features: Argument) -> Launch:
    spec, (grid,) = work.spec, work.spec.grids
    own_bytes = least_shared_bytes(work, network)
    room = min(work.limits.shared_bytes, _MAX_SHARED_BYTES) - own_bytes
    ends = accumulate(grids.table_bytes(work, grid, level) for level in grid.levels)
    staged = [0, *(end for end in ends if end <= room)]
    of_grid = tables.grid_type, len(grid.levels), len(staged) - 1, encoding_type(spec, work.dtype)
    arguments: Struct = dict(
        batch=work.batch,
        params=tables.argument,
        network=network.arguments,
        features=features,
        outputs=SLOTS.outputs,
        n_staged_params=staged[-1] // work.dtype.itemsize,
        active=grids.active_levels(grid, grid.levels),
        levels=tuple(grids.level_argument(spec, level) for level in grid.levels),
    )
    return Launch(
        "grid_network",
        template("GridNetwork", *of_grid, network.type, network.shared_bytes),
        (work.limits.n_multiprocessors, 1),
        _THREADS,
        arguments,
        own_bytes + ceil_div(staged[-1], 16) * 16,
        tables.includes + network.includes,
    )
