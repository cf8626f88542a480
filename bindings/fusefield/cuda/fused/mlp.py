"""The launches of the fused network. mlp_budget.py chooses among its strategies."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusefield.cuda.encodings.tree import ENCODING_HEADERS, encoding_type
from fusefield.cuda.fused import mlp_budget as budget
from fusefield.cuda.fused.mlp_budget import COLUMN_BYTES, GROUP_THREADS, TILE_ROWS, Run
from fusefield.cuda.launch import (
    CUDA_TYPES,
    NULL,
    RING_BYTES,
    Argument,
    Launch,
    Limits,
    Slot,
    Struct,
    ceil_div,
    template,
)
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import (
    Workspace,
    dual_array,
)
from fusefield.cuda.updates.reduction import Partials
from fusefield.specs.network import NetworkSpec

_MAX_WIDTH = 256
_MAX_PARAMS = 2**24
_MAX_SLOTS = 3
_FIRST_MATRIX_SHARES = 3
VERDICT_BYTES = 256


@dataclass(frozen=True)
class Head:
    """Where a backward pass starts: a type of heads.cuh, and what that reads and writes."""

    type: str
    rows: Argument
    other_rows: Argument
    results: Argument = NULL
    is_loss: bool = False
    ends_a_step: bool = False


def loss_head(network: NetworkSpec, loss_type: str) -> Head:
    activation = activation_type(network, network.output_activation)
    kind = template("LossHead", loss_type, network.n_outputs, activation)
    return Head(kind, SLOTS.targets, SLOTS.pdf, is_loss=True, ends_a_step=True)


def scaled_head(network: NetworkSpec, dtype: torch.dtype) -> Head:
    activation = activation_type(network, network.output_activation)
    kind = template("ScaledHead", CUDA_TYPES[dtype], network.n_outputs, activation)
    return Head(kind, SLOTS.upstream, SLOTS.upstream_factor, ends_a_step=True)


def upstream_head(work: Workspace, network: NetworkSpec, dtype: torch.dtype, stores: bool) -> Head:
    activation = activation_type(network, network.output_activation)
    kind = template(
        "UpstreamHead", CUDA_TYPES[dtype], stores, network.n_outputs, activation, work.real_type
    )
    return Head(
        kind, work.upstream["values"], work.upstream["tangents"], work.results if stores else NULL
    )


@dataclass(frozen=True)
class Tail:
    """Where it ends: a type of mlp_backward.cu, and where that writes."""

    type: str
    destination: Struct


@dataclass(frozen=True)
class Backward:
    launches: list[Launch]
    partials: list[Partials]
    losses: tuple[Slot, int]


def can_fuse(network: NetworkSpec, dtype: torch.dtype, limits: Limits) -> bool:
    return (
        dtype.itemsize == 2
        and network.n_neurons <= _MAX_WIDTH
        and network.n_neurons % 16 == 0
        and network.n_hidden_layers > 0
        # Beyond 128 neurons, registers do not hold a layer beside several chunks of outputs.
        and (network.n_neurons <= 128 or network.n_outputs <= budget.CHUNK_COLUMNS)
        and network.n_inputs > 0
        and not network.skip_connections
        and _slot_bytes(network) + RING_BYTES + budget.bias_bytes(network)
        <= limits.shared_bytes - budget.MAX_GROUPS * budget.MAXIMA_BYTES
        and network.n_params <= _MAX_PARAMS
        and 2 * _stage_bytes(network) <= limits.shared_bytes
    )


def recorded_bytes(network: NetworkSpec, limits: Limits) -> int:
    """What a forward pass can keep of each sample for the backward pass, or 0 if it should not.

    Other activations keep slopes where the deltas go, which would not survive a second backward.
    """
    if budget.runs_in_registers(network, limits) or not network.hidden.has_slope_in_value:
        return 0
    return _spilled_activation_bytes(network) // TILE_ROWS


def forward(work: Workspace, network: NetworkSpec, output_dtype: torch.dtype) -> list[Launch]:
    threads = GROUP_THREADS * budget.count_groups(budget.forward_registers(network))
    weights = _plan_weights(work, network, work.limits.shared_bytes, (True, False, False))
    recorder = "NoRecorder"
    records = _gradients()
    if work.keeps_activations:
        recorder = template("SpilledGradients", *_recorder_types(work, network))
        records = _gradients(activations=_spilled_activations(work, network))
    kernel = template(
        "MlpForward",
        shape_type(work.storage_type, network),
        encoding_type(work.spec, work.dtype),
        activation_type(network, network.activation),
        activation_type(network, network.output_activation),
        weights.type,
        recorder,
        CUDA_TYPES[output_dtype],
        weights.shared_bytes,
    )
    launch = Launch(
        "mlp_forward",
        kernel,
        (_count_blocks(work), 1),
        threads,
        dict(batch=work.batch, weights=weights.source, outputs=SLOTS.outputs, records=records),
        weights.shared_bytes,
        ENCODING_HEADERS,
    )
    return [*weights.launches, launch]


def backward(
    work: Workspace, network: NetworkSpec, head: Head, tail: Tail | None, wants_weights: bool
) -> Backward:
    types = _recorder_types(work, network)
    n_blocks = _count_blocks(work)
    runs = budget.runs_in_registers(network, work.limits)
    later: list[Launch] = []
    if runs:
        runs = runs if wants_weights else (budget.plan_run(network, work.limits, 0, -1),)
        strategies = [template("GradientsInRegisters", *types, r.first, r.last) for r in runs]
        partials = _allocate_partials(work, network, (0, network.n_hidden_layers + 1), n_blocks)
        gradients = _gradients(
            work.verdicts, partials=partials[0].sums, bias_partials=partials[1].sums
        )
    else:
        n_layers = network.n_hidden_layers
        signs = budget.keeps_signs(network, 0, n_layers, in_shared=False)
        runs = (
            Run(0, n_layers, budget.count_groups(budget.backward_registers(network, signs)), 0),
        )
        strategies = [template("SpilledGradients", *types)]
        n_tiles = _count_spilled_tiles(work)
        deltas = work.allocate(n_tiles * budget.spilled_delta_bytes(network))
        exponents = work.allocate(4 * n_tiles * (n_layers + 1))
        stash = _spilled_activations(work, network)
        gradients = _gradients(work.verdicts, activations=stash, deltas=deltas, exponents=exponents)
        launch, partials = _second_pass(work, network, strategies[0], gradients)
        later = [launch] if wants_weights else []

    # Every run writes the same partial losses. Those of the last one count.
    losses = work.allocate(4 * n_blocks * max(run.n_groups for run in runs) * GROUP_THREADS // 32)
    of_head = dict(
        rows=head.rows, other_rows=head.other_rows, results=head.results, n_batch_samples=NULL
    )
    if head.is_loss:
        of_head |= dict(results=losses, n_batch_samples=SLOTS.n_batch_samples)
    encoding = encoding_type(work.spec, work.dtype)
    launches = []
    for run, strategy in zip(runs, strategies, strict=True):
        own_tail = tail if run.first == 0 else None
        own_bytes = run.n_groups * (run.group_bytes + budget.MAXIMA_BYTES)
        room = work.limits.shared_bytes - own_bytes
        legs = not work.keeps_activations, True, own_tail is not None
        threads = run.n_groups * GROUP_THREADS
        weights = _plan_weights(work, network, room, legs)
        shared_bytes = weights.shared_bytes + own_bytes
        parts = weights.type, strategy, head.type, own_tail.type if own_tail else "NoTail"
        sizes = work.keeps_activations, run.n_groups, shared_bytes
        kernel = template("MlpBackward", types[0], encoding, types[1], *parts, *sizes)
        arguments: Struct = dict(
            batch=work.batch,
            weights=weights.source,
            head=of_head,
            gradients=gradients,
            tail=own_tail.destination if own_tail else dual_array(NULL),
            clears_verdicts=run is runs[0],
        )
        shape = (n_blocks, 1), threads
        launch = Launch("mlp_backward", kernel, *shape, arguments, shared_bytes, ENCODING_HEADERS)
        launches += [*weights.launches, launch]
    partials = [each for each in partials if each.n_params]
    return Backward(launches + later, partials, (losses, n_blocks * threads // 32))


def _gradients(verdicts: Argument = NULL, **given: Argument) -> Struct:
    """A `WeightGradientArgs`."""
    names = "partials", "bias_partials", "activations", "deltas", "exponents"
    return dict.fromkeys(names, NULL) | given | dict(verdicts=verdicts)


def shape_type(storage: str, network: NetworkSpec) -> str:
    sizes = network.n_inputs, network.n_neurons, network.n_hidden_layers, network.n_outputs
    return template("Shape", storage, *sizes, network.bias)


def _recorder_types(work: Workspace, network: NetworkSpec) -> tuple[str, str, str]:
    return (
        shape_type(work.storage_type, network),
        activation_type(network, network.activation),
        work.real_type,
    )


def _allocate_partials(
    work: Workspace, network: NetworkSpec, layers: tuple[int, int], n_parts: int
) -> list[Partials]:
    """For the weights of a range of layers, and for their biases."""
    weights = [rows * columns for rows, columns in network.matrices]
    biases = [rows * network.bias for rows, _ in network.matrices]
    partials = []
    for start, sizes in ((0, weights), (network.n_weights, biases)):
        first, size = start + sum(sizes[: layers[0]]), sum(sizes[slice(*layers)])
        sums = work.allocate(4 * size * n_parts)
        partials.append(Partials(sums, first, size, n_parts, is_matrix=sizes is weights))
    return partials


def _count_tiles(work: Workspace) -> int:
    return work.capacity // (TILE_ROWS // 2 if work.is_dual else TILE_ROWS)


def _count_blocks(work: Workspace) -> int:
    return min(work.limits.n_multiprocessors, _count_tiles(work), VERDICT_BYTES)


def _count_spilled_tiles(work: Workspace) -> int:
    """Tiles past the batch's end, which streamed weights make groups go through, share one more."""
    return _count_tiles(work) + 1


def _spilled_activation_bytes(network: NetworkSpec) -> int:
    record = budget.record_bytes(network, 0, network.n_hidden_layers, in_shared=False)
    return record - budget.spilled_delta_bytes(network)


def _spilled_activations(work: Workspace, network: NetworkSpec) -> Slot:
    n_bytes = _count_spilled_tiles(work) * _spilled_activation_bytes(network)
    return work.keep(n_bytes) if work.keeps_activations else work.allocate(n_bytes)


@dataclass(frozen=True)
class _Weights:
    type: str
    source: Argument
    shared_bytes: int
    launches: list[Launch]


def _plan_weights(
    work: Workspace, network: NetworkSpec, room: int, legs: tuple[bool, bool, bool]
) -> _Weights:
    """Weights stay in shared memory if they fit, and are streamed through it if not.

    `legs` says whether the kernel goes forward, backward, and on to the inputs.
    """
    shape, all_bytes = shape_type(work.storage_type, network), 2 * network.n_weights
    bias_bytes = budget.bias_bytes(network)
    room -= bias_bytes
    if all_bytes <= room:
        return _Weights(
            template("ResidentWeights", shape),
            dict(params=SLOTS.params, panels=NULL),
            all_bytes + bias_bytes,
            [],
        )
    slot_bytes = _slot_bytes(network)
    n_slots = min((room - RING_BYTES) // slot_bytes, _MAX_SLOTS)
    panels = work.allocate(all_bytes)
    source = dict(params=SLOTS.params, panels=panels)
    blocks = ceil_div(network.n_weights // 8, 256), 1
    pack = Launch("pack_weights", template("PackWeights", shape), blocks, 256, source)
    streamed = template("StreamedWeights", shape, n_slots, *legs)
    return _Weights(streamed, source, n_slots * slot_bytes + RING_BYTES + bias_bytes, [pack])


def _slot_bytes(network: NetworkSpec) -> int:
    """The largest panel."""
    widest_chunk = min(budget.CHUNK_COLUMNS, max(network.n_inputs, network.n_padded_outputs))
    hidden = min(network.n_neurons, 128) if network.n_hidden_layers > 1 else 0
    return 2 * network.n_neurons * max(hidden, widest_chunk)


def _second_pass_groups(network: NetworkSpec) -> int:
    return 2 if network.n_neurons > 64 else 1


def _stage_bytes(network: NetworkSpec) -> int:
    return (network.n_neurons + 64 * _second_pass_groups(network)) * COLUMN_BYTES


def _second_pass(
    work: Workspace, network: NetworkSpec, strategy: str, gradients: Argument
) -> tuple[Launch, list[Partials]]:
    width, room = network.n_neurons, work.limits.shared_bytes
    n_groups, stage_bytes = _second_pass_groups(network), _stage_bytes(network)
    n_stages = min(room // stage_bytes, 4)
    columns = [network.n_inputs] * _FIRST_MATRIX_SHARES
    columns += [width] * (network.n_hidden_layers - 1) + [network.n_padded_outputs]
    n_pieces = sum(ceil_div(n, 64 * n_groups) for n in columns)
    n_resident = work.limits.n_multiprocessors * min(room // (n_stages * stage_bytes), 3)
    n_parts = max(1, min(n_resident // n_pieces, _count_tiles(work) // 4))

    first = _allocate_partials(work, network, (0, 1), n_parts * _FIRST_MATRIX_SHARES)
    others = _allocate_partials(work, network, (1, network.n_hidden_layers + 1), n_parts)
    partials = [first[0], others[0], first[1], others[1]]
    names = "first_partials", "later_partials", "first_bias_partials", "later_bias_partials"
    sums = {name: each.sums for name, each in zip(names, partials, strict=True)}
    types = shape_type(work.storage_type, network), encoding_type(work.spec, work.dtype), strategy
    launch = Launch(
        "mlp_weight_gradient",
        template("MlpWeightGradient", *types, n_groups, n_stages, _FIRST_MATRIX_SHARES),
        (n_parts, n_pieces),
        n_groups * GROUP_THREADS,
        dict(batch=work.batch, gradients=gradients, **sums),
        n_stages * stage_bytes,
        ENCODING_HEADERS,
    )
    return launch, partials
