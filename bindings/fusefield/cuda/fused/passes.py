"""A model's forward and backward passes as lists of launches."""

from __future__ import annotations

from dataclasses import replace

import torch

from fusefield.cuda.encodings import grid, grid_gradient, splines, tree
from fusefield.cuda.fused import grid_network, mlp
from fusefield.cuda.launch import CUDA_TYPES, NULL, Launch, Struct, template
from fusefield.cuda.planning.slots import ADAM_STATE, SLOTS
from fusefield.cuda.planning.workspace import (
    Workspace,
    dual_array,
)
from fusefield.cuda.updates.adam import adam_arguments, adam_type
from fusefield.cuda.updates.loss import loss_type
from fusefield.cuda.updates.reduction import STORE_GRADIENT, Reduction, Sink
from fusefield.specs.loss import LossSpec
from fusefield.specs.optimizer import AdamSpec


def forward(
    work: Workspace, output_dtype: torch.dtype, records: bool = False, for_inputs: bool = False
) -> list[Launch]:
    """It keeps the features, with `records` the activations, and `for_inputs` the slopes."""
    work = replace(work, keeps_activations=records, has_slopes=for_inputs)
    if grid_network.pays(work):
        work.memory.kept += work.feature_bytes
        return [grid_network.forward(work, output_dtype, work.features)]
    return _gather_and_keep(work) + _to_outputs(work, output_dtype)


def infer(work: Workspace, output_dtype: torch.dtype) -> list[Launch]:
    """A forward pass that keeps nothing."""
    if grid_network.pays(work):
        return [grid_network.forward(work, output_dtype, NULL)]
    work = replace(work, features=work.allocate(work.feature_bytes))
    return _gather(work, for_training=False) + _to_outputs(work, output_dtype)


def backward(
    work: Workspace, upstream_dtype: torch.dtype, wanted: tuple[bool, bool], recorded: bool = False
) -> list[Launch]:
    """From upstream gradients to those of inputs and parameters, each if `wanted`."""
    work = replace(work, keeps_activations=recorded, has_slopes=wanted[0])
    return _from_upstream(work, upstream_dtype, *wanted, stores=False)


def value_and_gradient(work: Workspace, dtype: torch.dtype) -> list[Launch]:
    """A network's outputs and its input gradient, from one run through it."""
    work = replace(work, has_slopes=True)
    return _gather_and_keep(work) + _from_upstream(work, dtype, True, False, stores=True)


def second_order(
    work: Workspace, upstream_dtype: torch.dtype, wanted: tuple[bool, bool, bool]
) -> list[Launch]:
    """The backward pass in dual numbers. The third result is the gradient of the upstream one."""
    work = replace(work, is_dual=True, has_slopes=True)
    if not work.spec.network:
        return _from_upstream(work, upstream_dtype, *wanted)
    tangents = work.allocate_planes(work.spec.encoding.width)
    work = replace(work, tangents=tangents, tangent_exponents=work.allocate_planes(1))
    return [tree.tangents(work), *_from_upstream(work, upstream_dtype, *wanted)]


def train(work: Workspace, loss: LossSpec, adam: AdamSpec | None) -> list[Launch]:
    """From inputs and targets to the loss, and to updated parameters or else their gradient."""
    network, sink = work.spec.network, STORE_GRADIENT
    assert network
    work = replace(work, features=work.allocate(work.feature_bytes))
    if adam:
        work, sink = _applying(adam, work)
    head = mlp.loss_head(network, loss_type(loss))
    return _gather(work, for_training=True) + _through_network(work, head, False, sink)


def backward_with_adam(
    work: Workspace, upstream_dtype: torch.dtype, adam: AdamSpec, recorded: bool
) -> list[Launch]:
    """From upstream gradients, times a factor, to updated parameters."""
    assert work.spec.network
    head = mlp.scaled_head(work.spec.network, upstream_dtype)
    work, sink = _applying(adam, replace(work, keeps_activations=recorded))
    return _through_network(work, head, False, sink)


def _applying(adam: AdamSpec, work: Workspace) -> tuple[Workspace, Sink]:
    work = replace(work, verdicts=work.allocate(mlp.VERDICT_BYTES))
    arguments = adam_arguments(adam, SLOTS.params, ADAM_STATE)
    arguments |= dict(verdicts=work.verdicts, status=SLOTS.step_status)
    return work, Sink(template("ApplyAdam", adam_type(adam)), arguments)


def _gather(work: Workspace, for_training: bool) -> list[Launch]:
    launches = []
    for each in work.spec.grids:
        is_plain = each.has_tcnn_form
        launches += (
            grid.gather(work, each, for_training) if is_plain else splines.gather(work, each)
        )
    return launches


def _gather_and_keep(work: Workspace) -> list[Launch]:
    work.memory.kept += work.feature_bytes + work.slope_bytes
    return _gather(work, for_training=True)


def _to_outputs(work: Workspace, dtype: torch.dtype) -> list[Launch]:
    network = work.spec.network
    return (
        mlp.forward(work, network, dtype) if network else [tree.encode(work, dtype, SLOTS.outputs)]
    )


def _from_upstream(
    work: Workspace, dtype: torch.dtype, wants_inputs: bool, wants_params: bool, stores: bool
) -> list[Launch]:
    """With `stores` it also writes `work.results`."""
    sink = STORE_GRADIENT if wants_params else None
    if network := work.spec.network:
        head = mlp.upstream_head(work, network, dtype, stores)
        return _through_network(work, head, wants_inputs, sink)
    rows = template("UpstreamRows", CUDA_TYPES[dtype], work.spec.encoding.width)
    launches = [tree.encode(work, torch.float32, work.results)] if stores else []
    left = Reduction(sink) if sink else None
    return launches + _through_encoding(work, rows, work.upstream, wants_inputs, left)


def _through_network(
    work: Workspace, head: mlp.Head, wants_inputs: bool, sink: Sink | None
) -> list[Launch]:
    spec = work.spec
    assert spec.network
    first, *others = spec.encoding.leaves
    tail, planes = None, None
    if wants_inputs and tree.copies_inputs(spec) and not work.is_dual:
        tail = mlp.Tail(template("RowsTail", spec.n_inputs), dual_array(SLOTS.input_gradient))
    elif wants_inputs or (sink and spec.grids):
        n_columns = spec.encoding.width if others or not spec.grids else first.width
        planes = work.allocate_gradient_planes(n_columns)
        tail = mlp.Tail(template("PlanesTail", n_columns), planes)

    network = mlp.backward(work, spec.network, head, tail, wants_weights=sink is not None)
    # The block that totals the loss also counts the step, so it gets one term even without a loss.
    losses = network.losses if head.is_loss else (SLOTS.loss, 1) if head.ends_a_step else None
    left = Reduction(sink, tuple(network.partials), losses) if sink else None
    if planes:
        return network.launches + _through_encoding(
            work, "UpstreamPlanes", planes, wants_inputs, left
        )
    return network.launches + (left.launches() if left else [])


def _through_encoding(
    work: Workspace,
    upstream_type: str,
    upstream: Struct,
    wants_inputs: bool,
    left: Reduction | None,
) -> list[Launch]:
    """`left` is the reduction still to do, if parameter gradients are wanted."""
    spec = work.spec
    launches = []
    # Grids read a network's planes as they are, unless a product stands in between.
    columns = tree.grid_columns(spec.encoding) if spec.network else None
    planes = upstream
    if columns is None and spec.grids and (left or (wants_inputs and work.is_dual)):
        planes = work.allocate_gradient_planes(spec.n_grid_features)
        launches.append(tree.feature_gradient(work, upstream_type, upstream, planes))
    shifts = {g: columns[g] - g.levels[0].first_feature if columns else 0 for g in spec.grids}

    if wants_inputs:
        first_planes, n_planes = tree.first_curvature_planes(spec) if work.is_dual else ({}, 0)
        curvatures = work.allocate_planes(n_planes)
        for each, first in first_planes.items():
            own = curvatures + 4 * first * work.capacity
            curvature = grid.curvature if each.has_tcnn_form else splines.curvature
            launches += curvature(work, each, planes, shifts[each], own)
        launches.append(tree.input_gradient(work, upstream_type, upstream, curvatures))
    if left:
        for each in spec.grids:
            sources = [grid_gradient.Source(work, each, planes, shifts[each])]
            if not each.has_tcnn_form:
                more, sources = splines.sources(work, each, planes, shifts[each])
                launches += more
            for source in sources:
                more, left = grid_gradient.parameter_gradient(source, left)
                launches += more
        launches += left.launches()
    return launches
