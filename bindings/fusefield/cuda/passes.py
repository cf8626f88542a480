"""A model's forward and backward passes as lists of launches."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusefield.cuda import encoding, grid, grid_gradient, mlp
from fusefield.cuda.adam import adam_arguments, adam_type
from fusefield.cuda.launch import CUDA_TYPES, Launch, Slot, template
from fusefield.cuda.loss import loss_type
from fusefield.cuda.reduction import Reduction
from fusefield.cuda.workspace import FIRST_SINK_SLOT, INPUT_GRADIENT, PARAMS, ROWS, Sink, Workspace
from fusefield.specs.loss import LossSpec
from fusefield.specs.optimizer import AdamSpec

# Its two slots are the gradient, and whether to add to it.
_STORE_GRADIENT = Sink("StoreGradient", (Slot(FIRST_SINK_SLOT), Slot(FIRST_SINK_SLOT + 1)))


def forward(work: Workspace, output_dtype: torch.dtype, for_training: bool = True) -> list[Launch]:
    network = work.spec.network
    last = (
        mlp.forward(work, network, output_dtype)
        if network
        else [encoding.encode(work, output_dtype)]
    )
    return _gather(work, for_training) + last


def keeping_activations(
    work: Workspace, planner: Callable[[Workspace], list[Launch]]
) -> list[Launch]:
    """`planner`'s pass, where the forward one leaves the network's activations for the backward."""
    work.keeps_activations = True
    return planner(work)


def infer(work: Workspace, output_dtype: torch.dtype) -> list[Launch]:
    """A forward pass that leaves no features behind."""
    work.features = work.allocate(work.feature_bytes)
    return forward(work, output_dtype, for_training=False)


def backward(
    work: Workspace, upstream_dtype: torch.dtype, wanted: tuple[bool, bool]
) -> list[Launch]:
    """From upstream gradients to those of inputs and parameters, each if `wanted`."""
    wants_inputs, wants_params = wanted
    sink = _STORE_GRADIENT if wants_params else None
    upstream = CUDA_TYPES[upstream_dtype]
    if work.spec.network:
        return _through_network(work, mlp.Head("UpstreamHead", upstream), wants_inputs, sink)
    rows = template("UpstreamRows", upstream, work.spec.encoding.width)
    return _through_encoding(work, rows, ROWS, wants_inputs, Reduction(sink) if sink else None)


def train(work: Workspace, loss: LossSpec, adam: AdamSpec | None) -> list[Launch]:
    """From inputs and targets to the loss, and to updated parameters or else their gradient."""
    work.features = work.allocate(work.feature_bytes)
    sink = _STORE_GRADIENT
    if adam:
        arguments = adam_arguments(adam, PARAMS, FIRST_SINK_SLOT)
        sink = Sink(template("ApplyAdam", adam_type(adam)), arguments)
    return _gather(work, for_training=True) + _through_network(
        work, mlp.Head("LossHead", loss_type(loss)), False, sink
    )


def _gather(work: Workspace, for_training: bool) -> list[Launch]:
    return [launch for each in work.spec.grids for launch in grid.gather(work, each, for_training)]


def _through_network(
    work: Workspace, head: mlp.Head, wants_inputs: bool, sink: Sink | None
) -> list[Launch]:
    spec = work.spec
    assert spec.network
    first, *others = spec.encoding.leaves
    tail, planes = None, None
    if wants_inputs and encoding.copies_inputs(spec):
        tail = mlp.Tail(template("RowsTail", spec.n_inputs), INPUT_GRADIENT)
    elif wants_inputs or (sink and spec.grids):
        n_columns = spec.encoding.width if others or not spec.grids else first.width
        planes = work.allocate_planes(n_columns)
        tail = mlp.Tail(template("PlanesTail", n_columns), planes)

    network = mlp.backward(work, spec.network, head, tail, wants_weights=sink is not None)
    losses = network.losses if head.template == "LossHead" else None
    left = Reduction(sink, tuple(network.partials), losses) if sink else None
    if planes:
        return network.launches + _through_encoding(
            work, "UpstreamPlanes", planes, wants_inputs, left
        )
    return network.launches + (left.launches() if left else [])


def _through_encoding(
    work: Workspace, upstream_type: str, upstream: Slot, wants_inputs: bool, left: Reduction | None
) -> list[Launch]:
    """`left` is the reduction still to do, if parameter gradients are wanted."""
    spec = work.spec
    launches = []
    # Grids read a network's planes as they are, unless a product stands in between.
    columns = encoding.grid_columns(spec.encoding) if spec.network else None
    planes = upstream
    if columns is None and spec.grids:
        planes = work.allocate_planes(spec.n_grid_features)
        launches.append(encoding.feature_gradient(work, upstream_type, upstream, planes))
    shifts = {g: columns[g] - g.levels[0].first_feature if columns else 0 for g in spec.grids}

    if wants_inputs:
        first_planes, n_planes = encoding.first_gradient_planes(spec)
        level_gradients = work.allocate_planes(n_planes)
        for each, first in first_planes.items():
            own = level_gradients + 4 * first * work.capacity
            launches += grid.input_gradient(work, each, planes, shifts[each], own)
        launches.append(encoding.input_gradient(work, upstream_type, upstream, level_gradients))
    if left:
        for each in spec.grids:
            more, left = grid_gradient.parameter_gradient(work, each, planes, shifts[each], left)
            launches += more
        launches += left.launches()
    return launches
