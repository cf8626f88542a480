"""The launches of the fused network. mlp_budget.py chooses among its strategies."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusefield.cuda.encodings.tree import ENCODING_HEADERS, encoding_type
from fusefield.cuda.fused import mlp_budget as budget
from fusefield.cuda.fused.mlp_budget import GROUP_THREADS, TILE_ROWS, Run
from fusefield.cuda.fused.mlp_layout import (
    allocate_partials,
    count_tiles,
    gradient_arguments,
    recorder_types,
    shape_type,
)
from fusefield.cuda.fused.mlp_rebuilding import rebuilt_layers
from fusefield.cuda.fused.mlp_spilling import Spill, plan_spill, second_pass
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
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import (
    Workspace,
    dual_array,
)
from fusefield.cuda.updates.reduction import Partials
from fusefield.specs.network import NetworkSpec

__all__ = [
    "VERDICT_BYTES",
    "Backward",
    "Head",
    "Tail",
    "backward",
    "can_fuse",
    "forward",
    "loss_head",
    "recorded_bytes",
    "scaled_head",
    "shape_type",
    "upstream_head",
]

_MAX_WIDTH = 256
_MAX_PARAMS = 2**24
_MAX_SLOTS = 4
_MIN_SLOTS_TO_LAG = 3
_PART_COLUMNS = 128, 64, 32, 16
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
    room = limits.shared_bytes - budget.MAX_GROUPS * budget.MAXIMA_BYTES
    return (
        dtype.itemsize == 2
        and network.n_neurons <= _MAX_WIDTH
        and network.n_neurons % 16 == 0
        and network.n_hidden_layers > 0
        # Beyond 128 neurons, registers do not hold a layer beside several chunks of outputs.
        and (network.n_neurons <= 128 or network.n_outputs <= budget.CHUNK_COLUMNS)
        and network.n_inputs > 0
        and _count_slots(network, room, _PART_COLUMNS[-1]) >= 2
        and network.n_params <= _MAX_PARAMS
    )


def recorded_bytes(network: NetworkSpec, limits: Limits) -> int:
    """The most that a forward pass keeps of a sample for the backward pass, or 0 if it should not.

    Other activations keep slopes where the deltas go, which would not survive a second backward.
    """
    if _runs(network, limits, is_dual=False) or not network.hidden.has_slope_in_value:
        return 0
    spills = []
    for rebuilt in ((), rebuilt_layers(network, limits)):
        inputs = budget.stashed_inputs(network, 0, network.n_hidden_layers, 0 in rebuilt, False)
        without_values = rebuilt[:-1]  # the last may be kept
        spills.append(Spill(network, inputs, rebuilt, without_values, rebuilt))
    return max(spill.activation_bytes for spill in spills) // TILE_ROWS


def forward(work: Workspace, network: NetworkSpec, output_dtype: torch.dtype) -> list[Launch]:
    n_tiles = _tiles_at_once(work, network)
    n_groups = budget.count_groups(budget.forward_registers(network, n_tiles))
    legs = True, False, 0, False
    weights = _plan_weights(work, network, n_groups, work.limits.shared_bytes, legs)
    recorder = "NoRecorder"
    records = gradient_arguments()
    if work.keeps_activations:
        spill = plan_spill(work, network)
        recorder = spill.type(work)
        records = gradient_arguments(activations=_spilled_activations(work, spill))
    kernel = template(
        "MlpForward",
        shape_type(work.storage_type, network),
        encoding_type(work.spec, work.dtype),
        activation_type(network, network.activation),
        activation_type(network, network.output_activation),
        weights.type,
        recorder,
        CUDA_TYPES[output_dtype],
        n_tiles,
        weights.shared_bytes,
    )
    launch = Launch(
        "mlp_forward",
        kernel,
        (_count_blocks(work), 1),
        n_groups * GROUP_THREADS,
        dict(batch=work.batch, weights=weights.source, outputs=SLOTS.outputs, records=records),
        weights.shared_bytes,
        ENCODING_HEADERS,
    )
    return [*weights.launches, launch]


def backward(
    work: Workspace, network: NetworkSpec, head: Head, tail: Tail | None, wants_weights: bool
) -> Backward:
    types = recorder_types(work, network)
    n_blocks = _count_blocks(work)
    runs = _runs(network, work.limits, work.is_dual)
    later: list[Launch] = []
    lowest = 0
    if runs:
        ranges = [(run.first, run.last) for run in runs] if wants_weights else [(0, -1)]
        runs = tuple(
            budget.plan_run(network, work.limits, work.is_dual, *each, has_tail=bool(tail))
            for each in ranges
        )
        strategies = [
            template("GradientsInRegisters", *types, r.first, r.last, r.in_place, *r.inputs)
            for r in runs
        ]
        partials = allocate_partials(work, network, (0, network.n_hidden_layers + 1), n_blocks)
        gradients = gradient_arguments(
            work.verdicts, partials=partials[0].sums, bias_partials=partials[1].sums
        )
    else:
        n_layers = network.n_hidden_layers
        signs = budget.keeps_signs(network, 0, n_layers, in_shared=False)
        runs = (
            Run(0, n_layers, budget.count_groups(budget.backward_registers(network, signs)), 0),
        )
        spill = plan_spill(work, network, wants_weights)
        strategies, lowest = [spill.type(work)], int(0 in spill.without_deltas and not tail)
        gradients = gradient_arguments(
            work.verdicts,
            activations=_spilled_activations(work, spill),
            deltas=work.allocate(count_tiles(work) * spill.delta_bytes),
            exponents=work.allocate(4 * count_tiles(work) * (n_layers + 1)),
        )
        later, partials = second_pass(work, spill, gradients) if wants_weights else ([], [])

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
        legs = not work.keeps_activations, True, lowest, own_tail is not None
        threads = run.n_groups * GROUP_THREADS
        weights = _plan_weights(work, network, run.n_groups, room, legs)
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


def _runs(network: NetworkSpec, limits: Limits, is_dual: bool) -> tuple[Run, ...] | None:
    n_rebuilt = 0 if is_dual else len(rebuilt_layers(network, limits))
    return budget.runs_in_registers(network, limits, is_dual, n_rebuilt)


def _tiles_at_once(work: Workspace, network: NetworkSpec) -> int:
    """Of a group in the forward pass."""
    pays = (
        work.limits.arch != 90
        and not work.keeps_activations
        and network.hidden.has_slope_in_value  # other activations need more registers
        and network.n_weights >= tuning.MIN_WEIGHTS_TO_PAIR
        and count_tiles(work) >= tuning.MIN_TILES_TO_PAIR * work.limits.n_multiprocessors
    )
    return 2 if pays and budget.holds_two_tiles(network, bool(work.spec.grids)) else 1


def _count_blocks(work: Workspace) -> int:
    return min(work.limits.n_multiprocessors, count_tiles(work), VERDICT_BYTES)


def _spilled_activations(work: Workspace, spill: Spill) -> Slot:
    n_bytes = count_tiles(work) * spill.activation_bytes
    return work.keep(n_bytes) if work.keeps_activations else work.allocate(n_bytes)


@dataclass(frozen=True)
class _Weights:
    type: str
    source: Argument
    shared_bytes: int
    launches: list[Launch]


def _plan_weights(
    work: Workspace,
    network: NetworkSpec,
    n_groups: int,
    room: int,
    legs: tuple[bool, bool, int, bool],
) -> _Weights:
    """Weights stay in shared memory if they fit, and are streamed through it if not.

    `legs` says whether the kernel goes forward, backward, to which layer, and on to the inputs.
    """
    shape, all_bytes = shape_type(work.storage_type, network), 2 * network.n_weights
    bias_bytes = budget.bias_bytes(network)
    if all_bytes + bias_bytes <= room:
        return _Weights(
            template("ResidentWeights", shape),
            dict(params=SLOTS.params, panels=NULL),
            all_bytes + bias_bytes,
            [],
        )
    part = _part_columns(network, work.limits, room)
    slot_bytes, n_slots = _slot_bytes(network, part), _count_slots(network, room, part)
    order = template("PanelOrder", shape, part, *legs)
    # A panel has 512 bytes or more, and its place in the order takes 8, twice. Copies may run over.
    packed = work.allocate(128 + all_bytes // 32 + all_bytes + slot_bytes)
    source = dict(params=SLOTS.params, panels=packed)
    blocks = ceil_div(network.n_weights // 8, 256), 1
    pack = Launch("pack_weights", template("PackWeights", shape, order), blocks, 256, source)
    streamed = template("StreamedWeights", shape, order, n_groups, n_slots, slot_bytes)
    return _Weights(streamed, source, n_slots * slot_bytes + RING_BYTES + bias_bytes, [pack])


def _part_columns(network: NetworkSpec, limits: Limits, room: int) -> int:
    """How many columns of a matrix are streamed at once: the most that leave enough slots.

    Only wgmma gains by more than a chunk, since it waits at the end of each part.
    """
    parts = [n for n in _PART_COLUMNS if limits.arch == 90 or n <= budget.CHUNK_COLUMNS]
    return max(parts, key=lambda n: min(_count_slots(network, room, n), _MIN_SLOTS_TO_LAG))


def _count_slots(network: NetworkSpec, room: int, part_columns: int) -> int:
    room -= RING_BYTES + budget.bias_bytes(network)
    return min(room // _slot_bytes(network, part_columns), _MAX_SLOTS)


def _slot_bytes(network: NetworkSpec, part_columns: int) -> int:
    """The largest panel."""
    inputs, outputs = (
        min(n, budget.CHUNK_COLUMNS) for n in (network.n_inputs, network.n_padded_outputs)
    )
    hidden = network.n_neurons if network.n_hidden_layers > 1 else 0
    part = network.n_neurons * min(max(inputs, hidden), part_columns)
    return 2 * max(part, outputs * network.matrices[-1][1])
