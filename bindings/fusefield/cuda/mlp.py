"""The launches of the fused network. mlp_budget.py chooses among its strategies."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusefield.cuda import mlp_budget as budget
from fusefield.cuda.activation import activation_type
from fusefield.cuda.encoding import ENCODING_HEADERS, encoding_type
from fusefield.cuda.launch import (
    CUDA_TYPES,
    NULL,
    Argument,
    Launch,
    Limits,
    Slot,
    ceil_div,
    template,
)
from fusefield.cuda.mlp_budget import COLUMN_BYTES, GROUP_THREADS, TILE_ROWS, Run
from fusefield.cuda.reduction import Partials
from fusefield.cuda.workspace import N_BATCH_SAMPLES, PARAMS, PDF, ROWS, Workspace
from fusefield.specs.network import NetworkSpec

_MAX_WIDTH = 256
_MAX_PARAMS = 2**24
_MAX_SLOTS = 3
_FIRST_MATRIX_SHARES = 3


@dataclass(frozen=True)
class Head:
    """Where a backward pass starts: a template of heads.cuh, and its first argument."""

    template: str
    argument: str


@dataclass(frozen=True)
class Tail:
    """Where it ends: a type of mlp_backward.cu, and where that writes."""

    type: str
    destination: Slot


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
        and not (network.skip_connections or network.bias)
        and network.n_params <= _MAX_PARAMS
        and 2 * _stage_bytes(network) <= limits.shared_bytes
    )


def recorded_bytes(network: NetworkSpec, limits: Limits) -> int:
    """What a forward pass can keep of each sample for the backward pass, or 0 if it should not.

    Other activations keep slopes where the deltas go, which would not survive a second backward.
    """
    if budget.runs_in_registers(network, limits) or network.activation not in ("ReLU", "None"):
        return 0
    return _spilled_activation_bytes(network) // TILE_ROWS


def forward(work: Workspace, network: NetworkSpec, output_dtype: torch.dtype) -> list[Launch]:
    weights = _plan_weights(work, network, work.limits.shared_bytes, (True, False, False))
    recorder = "NoRecorder"
    records: Argument = NULL, NULL, NULL, NULL
    if work.keeps_activations:
        types = _shape_type(work, network), activation_type(network, network.activation)
        recorder = template("SpilledGradients", *types)
        records = NULL, _spilled_activations(work, network), NULL, NULL
    kernel = template(
        "MlpForward",
        _shape_type(work, network),
        encoding_type(work),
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
        GROUP_THREADS * budget.count_groups(budget.forward_registers(network)),
        (work.batch, weights.source, ROWS, records),
        weights.shared_bytes,
        ENCODING_HEADERS,
    )
    return [*weights.launches, launch]


def backward(
    work: Workspace, network: NetworkSpec, head: Head, tail: Tail | None, wants_weights: bool
) -> Backward:
    types = _shape_type(work, network), activation_type(network, network.activation)
    n_blocks = _count_blocks(work)
    runs = budget.runs_in_registers(network, work.limits)
    later: list[Launch] = []
    if runs:
        runs = runs if wants_weights else runs[:1]
        strategies = [template("GradientsInRegisters", *types, r.first, r.last) for r in runs]
        sums = work.allocate(4 * n_blocks * network.n_params)
        gradients: Argument = (sums, NULL, NULL, NULL)
        partials = [Partials(sums, 0, network.n_params, n_blocks, is_matrix=True)]
    else:
        n_layers = network.n_hidden_layers
        signs = budget.keeps_signs(network, 0, n_layers, in_shared=False)
        runs = (
            Run(0, n_layers, budget.count_groups(budget.backward_registers(network, signs)), 0),
        )
        strategies = [template("SpilledGradients", *types)]
        n_tiles = _count_spilled_tiles(work)
        deltas = work.allocate(n_tiles * budget.spilled_delta_bytes(network))
        gradients = NULL, _spilled_activations(work, network), deltas, work.allocate(4 * n_tiles)
        launch, partials = _second_pass(work, network, strategies[0], gradients)
        later = [launch] if wants_weights else []

    # Every run writes the same partial losses. Those of the last one count.
    losses = work.allocate(4 * n_blocks * max(run.n_groups for run in runs) * GROUP_THREADS // 32)
    head_type = template(
        head.template,
        head.argument,
        network.n_outputs,
        activation_type(network, network.output_activation),
    )
    launches = []
    for run, strategy in zip(runs, strategies, strict=True):
        own_tail = tail if run.first == 0 else None
        own_bytes = run.n_groups * (run.group_bytes + budget.MAXIMA_BYTES)
        room = work.limits.shared_bytes - own_bytes
        legs = not work.keeps_activations, True, own_tail is not None
        weights = _plan_weights(work, network, room, legs)
        shared_bytes = weights.shared_bytes + own_bytes
        kernel = template(
            "MlpBackward",
            *(types[0], encoding_type(work), types[1], weights.type, strategy, head_type),
            *(
                own_tail.type if own_tail else "NoTail",
                work.keeps_activations,
                run.n_groups,
                shared_bytes,
            ),
        )
        arguments = (
            *(work.batch, weights.source, (ROWS, PDF, losses, N_BATCH_SAMPLES), gradients),
            own_tail.destination if own_tail else NULL,
        )
        threads = run.n_groups * GROUP_THREADS
        launches += weights.launches
        launches.append(
            Launch(
                "mlp_backward",
                kernel,
                (n_blocks, 1),
                threads,
                arguments,
                shared_bytes,
                ENCODING_HEADERS,
            )
        )
    return Backward(launches + later, partials, (losses, n_blocks * threads // 32))


def _shape_type(work: Workspace, network: NetworkSpec) -> str:
    sizes = network.n_inputs, network.n_neurons, network.n_hidden_layers, network.n_outputs
    return template("Shape", work.storage_type, *sizes)


def _count_blocks(work: Workspace) -> int:
    return min(work.limits.n_multiprocessors, work.capacity // TILE_ROWS)


def _count_spilled_tiles(work: Workspace) -> int:
    """Tiles past the batch's end, which streamed weights make groups go through, share one more."""
    return work.capacity // TILE_ROWS + 1


def _spilled_activation_bytes(network: NetworkSpec) -> int:
    record = budget.record_bytes(network, 0, network.n_hidden_layers, in_shared=False)
    return record - budget.spilled_delta_bytes(network)


def _spilled_activations(work: Workspace, network: NetworkSpec) -> Slot:
    n_bytes = _count_spilled_tiles(work) * _spilled_activation_bytes(network)
    return work.keep(n_bytes) if work.keeps_activations else work.allocate(n_bytes)


@dataclass(frozen=True)
class _Weights:
    type: str
    source: Slot
    shared_bytes: int
    launches: list[Launch]


def _plan_weights(
    work: Workspace, network: NetworkSpec, room: int, legs: tuple[bool, bool, bool]
) -> _Weights:
    """Weights stay in shared memory if they fit, and are streamed through it if not.

    `legs` says whether the kernel goes forward, backward, and on to the inputs.
    """
    shape, all_bytes = _shape_type(work, network), 2 * network.n_params
    if all_bytes <= room:
        return _Weights(template("ResidentWeights", shape), PARAMS, all_bytes, [])
    widest_chunk = min(budget.CHUNK_COLUMNS, max(network.n_inputs, network.n_padded_outputs))
    hidden = min(network.n_neurons, 128) if network.n_hidden_layers > 1 else 0
    slot_bytes = 2 * network.n_neurons * max(hidden, widest_chunk)
    n_slots = min(room // slot_bytes, _MAX_SLOTS)
    panels = work.allocate(all_bytes)
    blocks = ceil_div(network.n_params // 8, 256), 1
    pack = Launch("pack_weights", template("PackWeights", shape), blocks, 256, (PARAMS, panels))
    streamed = template("StreamedWeights", shape, n_slots, *legs)
    return _Weights(streamed, panels, n_slots * slot_bytes, [pack])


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
    n_parts = max(1, min(n_resident // n_pieces, work.capacity // (4 * TILE_ROWS)))

    n_first = width * network.n_inputs
    ranges = (
        (0, n_first, n_parts * _FIRST_MATRIX_SHARES),
        (n_first, network.n_params - n_first, n_parts),
    )
    partials = [
        Partials(work.allocate(4 * size * count), first, size, count, is_matrix=True)
        for first, size, count in ranges
    ]
    types = _shape_type(work, network), encoding_type(work), strategy
    launch = Launch(
        "mlp_weight_gradient",
        template("MlpWeightGradient", *types, n_groups, n_stages, _FIRST_MATRIX_SHARES),
        (n_parts, n_pieces),
        n_groups * GROUP_THREADS,
        (work.batch, gradients, *(each.sums for each in partials)),
        n_stages * stage_bytes,
        ENCODING_HEADERS,
    )
    return launch, partials
