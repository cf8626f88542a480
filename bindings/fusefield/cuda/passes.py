"""A model's forward and backward passes as lists of launches."""

from __future__ import annotations

import torch

from fusefield.cuda import encoding, grid, grid_gradient, mlp
from fusefield.cuda.adam import adam_arguments, adam_type
from fusefield.cuda.launch import CUDA_TYPES, NULL, Launch, Slot, template
from fusefield.cuda.loss import loss_type
from fusefield.cuda.reduction import Reduction
from fusefield.cuda.workspace import (
    FIRST_SINK_SLOT,
    INPUT_GRADIENT,
    PARAMS,
    RESULT_ROWS,
    ROWS,
    STEP_STATUS,
    TANGENT_ROWS,
    DualArray,
    Sink,
    Workspace,
)
from fusefield.specs.loss import LossSpec
from fusefield.specs.optimizer import AdamSpec

# Its two slots are the gradient, and whether to add to it.
_STORE_GRADIENT = Sink("StoreGradient", (Slot(FIRST_SINK_SLOT), Slot(FIRST_SINK_SLOT + 1)))


def forward(work: Workspace, output_dtype: torch.dtype, for_training: bool = True) -> list[Launch]:
    network = work.spec.network
    last = (
        mlp.forward(work, network, output_dtype)
        if network
        else [encoding.encode(work, output_dtype, ROWS)]
    )
    return _gather(work, for_training) + last


def infer(work: Workspace, output_dtype: torch.dtype) -> list[Launch]:
    """A forward pass that leaves no features behind."""
    work.features = work.allocate(work.feature_bytes)
    return forward(work, output_dtype, for_training=False)


def backward(
    work: Workspace, upstream_dtype: torch.dtype, wanted: tuple[bool, bool], stores: bool = False
) -> list[Launch]:
    """From upstream gradients to those of inputs and parameters, each if `wanted`.

    With `stores` the pass also writes the outputs, or in dual numbers their tangents.
    """
    wants_inputs, wants_params = wanted
    work.has_slopes |= wants_inputs
    sink = _STORE_GRADIENT if wants_params else None
    if network := work.spec.network:
        head = mlp.upstream_head(work, network, upstream_dtype, stores)
        return _through_network(work, head, wants_inputs, sink)
    rows = template("UpstreamRows", CUDA_TYPES[upstream_dtype], work.spec.encoding.width)
    upstream = ROWS, TANGENT_ROWS if work.is_dual else NULL
    launches = [encoding.encode(work, torch.float32, RESULT_ROWS)] if stores else []
    left = Reduction(sink) if sink else None
    return launches + _through_encoding(work, rows, upstream, wants_inputs, left)


def value_and_gradient(work: Workspace, dtype: torch.dtype) -> list[Launch]:
    """A network's outputs and its input gradient, from one run through it."""
    work.has_slopes = True
    return _gather(work, for_training=True) + backward(work, dtype, (True, False), stores=True)


def second_order(
    work: Workspace, upstream_dtype: torch.dtype, wanted: tuple[bool, bool, bool]
) -> list[Launch]:
    """The backward pass in dual numbers. The third result is the gradient of the upstream one."""
    work.is_dual = work.has_slopes = True
    tangents = [encoding.tangents(work)] if work.spec.network else []
    return tangents + backward(work, upstream_dtype, wanted[:2], stores=wanted[2])


def train(work: Workspace, loss: LossSpec, adam: AdamSpec | None) -> list[Launch]:
    """From inputs and targets to the loss, and to updated parameters or else their gradient."""
    assert work.spec.network
    work.features = work.allocate(work.feature_bytes)
    sink = _STORE_GRADIENT
    if adam:
        work.verdicts = work.allocate(mlp.VERDICT_BYTES)
        arguments = adam_arguments(adam, PARAMS, FIRST_SINK_SLOT), work.verdicts, STEP_STATUS
        sink = Sink(template("ApplyAdam", adam_type(adam)), arguments)
    head = mlp.loss_head(work.spec.network, loss_type(loss))
    return _gather(work, for_training=True) + _through_network(work, head, False, sink)


def _gather(work: Workspace, for_training: bool) -> list[Launch]:
    return [launch for each in work.spec.grids for launch in grid.gather(work, each, for_training)]


def _through_network(
    work: Workspace, head: mlp.Head, wants_inputs: bool, sink: Sink | None
) -> list[Launch]:
    spec = work.spec
    assert spec.network
    first, *others = spec.encoding.leaves
    tail, planes = None, None
    if wants_inputs and encoding.copies_inputs(spec) and not work.is_dual:
        tail = mlp.Tail(template("RowsTail", spec.n_inputs), (INPUT_GRADIENT, NULL))
    elif wants_inputs or (sink and spec.grids):
        n_columns = spec.encoding.width if others or not spec.grids else first.width
        planes = work.allocate_gradient_planes(n_columns)
        tail = mlp.Tail(template("PlanesTail", n_columns), planes)

    network = mlp.backward(work, spec.network, head, tail, wants_weights=sink is not None)
    losses = network.losses if head.is_loss else None
    left = Reduction(sink, tuple(network.partials), losses) if sink else None
    if planes:
        return network.launches + _through_encoding(
            work, "UpstreamPlanes", planes, wants_inputs, left
        )
    return network.launches + (left.launches() if left else [])


def _through_encoding(
    work: Workspace,
    upstream_type: str,
    upstream: DualArray,
    wants_inputs: bool,
    left: Reduction | None,
) -> list[Launch]:
    """`left` is the reduction still to do, if parameter gradients are wanted."""
    spec = work.spec
    launches = []
    # Grids read a network's planes as they are, unless a product stands in between.
    columns = encoding.grid_columns(spec.encoding) if spec.network else None
    planes = upstream
    if columns is None and spec.grids and (left or (wants_inputs and work.is_dual)):
        planes = work.allocate_gradient_planes(spec.n_grid_features)
        launches.append(encoding.feature_gradient(work, upstream_type, upstream, planes))
    shifts = {g: columns[g] - g.levels[0].first_feature if columns else 0 for g in spec.grids}

    if wants_inputs:
        first_planes, n_planes = encoding.first_curvature_planes(spec) if work.is_dual else ({}, 0)
        curvatures = work.allocate_planes(n_planes)
        for each, first in first_planes.items():
            own = curvatures + 4 * first * work.capacity
            launches += grid.curvature(work, each, planes, shifts[each], own)
        launches.append(encoding.input_gradient(work, upstream_type, upstream, curvatures))
    if left:
        for each in spec.grids:
            more, left = grid_gradient.parameter_gradient(work, each, planes, shifts[each], left)
            launches += more
        launches += left.launches()
    return launches
