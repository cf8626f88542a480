"""The launches of the fused network, and the choice among its strategies.

Weights stay in shared memory if they fit and are streamed through it if not. Weight gradients stay
in registers if they fit and are computed by a second kernel if not.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusefield.cuda.encoding import ENCODING_HEADERS, encoding_type
from fusefield.cuda.launch import CUDA_TYPES, NULL, Argument, Launch, Slot, ceil_div, template
from fusefield.cuda.reduction import Partials
from fusefield.cuda.workspace import N_BATCH_SAMPLES, PARAMS, PDF, ROWS, Workspace
from fusefield.specs.network import NetworkSpec

MAX_WIDTH = 128
MAX_PARAMS = 2**24
_TILE_ROWS = 64
_GROUP_THREADS = 128
_CHUNK_COLUMNS = 64
_COLUMN_BYTES = 2 * _TILE_ROWS
_MAXIMA_BYTES = 32
_REGISTERS = 2**16
MAX_GROUPS = 6
SPARE_REGISTERS = 36


@dataclass(frozen=True)
class Head:
    """Where a backward pass starts: a template of heads.cuh, and its first argument."""

    template: str
    argument: str


@dataclass(frozen=True)
class Backward:
    launches: list[Launch]
    partials: Partials
    losses: tuple[Slot, int]


def can_fuse(network: NetworkSpec) -> bool:
    return (
        network.n_neurons <= MAX_WIDTH
        and network.n_neurons % 16 == 0
        and network.n_hidden_layers > 0
        and network.n_inputs > 0
        and network.n_params <= MAX_PARAMS
    )


def forward(work: Workspace, network: NetworkSpec, output_dtype: torch.dtype) -> list[Launch]:
    weights = _plan_weights(work, network, work.limits.shared_bytes, backward=False, tail=False)
    n_groups = _count_groups(_working_registers(network))
    kernel = template(
        "MlpForward",
        _shape_type(work, network),
        encoding_type(work),
        _activation_type(network.activation),
        _activation_type(network.output_activation),
        weights.type,
        CUDA_TYPES[output_dtype],
        weights.shared_bytes,
    )
    launch = Launch(
        "mlp_forward",
        kernel,
        (_count_blocks(work), 1),
        n_groups * _GROUP_THREADS,
        (work.batch, weights.source, ROWS),
        weights.shared_bytes,
        ENCODING_HEADERS,
    )
    return [*weights.launches, launch]


def backward(
    work: Workspace,
    network: NetworkSpec,
    head: Head,
    tail: tuple[str, Slot] | None,
    wants_weights: bool,
) -> Backward:
    """`tail` is a tail type of mlp_backward.cu, and where it writes."""
    shape, activation = _shape_type(work, network), _activation_type(network.activation)
    n_blocks = _count_blocks(work)
    n_groups = _groups_with_gradients_in_registers(work, network)
    later: list[Launch] = []
    if n_groups:
        strategy, group_bytes = "GradientsInRegisters", _group_bytes(network)
        sums, n_parts = work.allocate(4 * n_blocks * network.n_params), n_blocks
        gradients: Argument = (sums, NULL, NULL, NULL)
    else:
        strategy, group_bytes = "SpilledGradients", 0
        n_groups = _count_groups(_working_registers(network, backward=True))
        second_pass = _SecondPass.of(work, network)
        sums, n_parts = (
            work.allocate(4 * second_pass.n_parts * network.n_params),
            second_pass.n_parts,
        )
        gradients = (sums, *_allocate_spills(work, network, n_blocks * n_groups))
        later = [second_pass.launch(work, shape, gradients)] if wants_weights else []

    own_bytes = n_groups * (group_bytes + _MAXIMA_BYTES)
    room = work.limits.shared_bytes - own_bytes
    weights = _plan_weights(work, network, room, backward=True, tail=tail is not None)
    n_warps = n_blocks * n_groups * _GROUP_THREADS // 32
    losses = work.allocate(4 * n_warps)
    shared_bytes = weights.shared_bytes + own_bytes
    kernel = template(
        "MlpBackward",
        shape,
        encoding_type(work),
        activation,
        weights.type,
        template(strategy, shape, activation),
        template(
            head.template,
            head.argument,
            network.n_outputs,
            _activation_type(network.output_activation),
        ),
        tail[0] if tail else "NoTail",
        n_groups,
        shared_bytes,
    )
    head_arguments = ROWS, PDF, losses, N_BATCH_SAMPLES
    launch = Launch(
        "mlp_backward",
        kernel,
        (n_blocks, 1),
        n_groups * _GROUP_THREADS,
        (work.batch, weights.source, head_arguments, gradients, tail[1] if tail else NULL),
        shared_bytes,
        ENCODING_HEADERS,
    )
    partials = Partials(sums, 0, network.n_params, n_parts, is_matrix=True)
    return Backward([*weights.launches, launch, *later], partials, (losses, n_warps))


def _shape_type(work: Workspace, network: NetworkSpec) -> str:
    sizes = network.n_inputs, network.n_neurons, network.n_hidden_layers, network.n_outputs
    return template("Shape", work.storage_type, *sizes)


def _activation_type(name: str) -> str:
    return f"{name}Activation"


def _count_blocks(work: Workspace) -> int:
    return min(work.limits.n_multiprocessors, work.capacity // _TILE_ROWS)


def _working_registers(network: NetworkSpec, backward: bool = False) -> int:
    """A thread's need besides weight gradients: a layer in both precisions, and a chunk."""
    width = network.n_neurons
    outputs = min(network.n_padded_outputs, _CHUNK_COLUMNS)
    inputs = min(network.n_inputs, _CHUNK_COLUMNS)
    needed = max(3 * width // 4, width // 2 + inputs // 2, width // 4 + outputs // 2)
    if backward:
        needed = max(width, needed, width // 4 + 3 * outputs // 2)
        if network.n_padded_outputs > _CHUNK_COLUMNS:
            needed += width // 2
    return needed + SPARE_REGISTERS


def _count_groups(registers_per_thread: int) -> int:
    return min(_REGISTERS // (_GROUP_THREADS * 8 * ceil_div(registers_per_thread, 8)), MAX_GROUPS)


def _gradient_registers(network: NetworkSpec) -> int:
    return sum(8 * ceil_div(rows * columns // 256, 4) for rows, columns in network.matrices)


def _stash_bytes(network: NetworkSpec) -> int:
    hidden = 2 * network.n_neurons * network.n_hidden_layers
    return (network.n_inputs + hidden + network.n_padded_outputs) * _COLUMN_BYTES


def _group_bytes(network: NetworkSpec) -> int:
    return max(_stash_bytes(network), 4 * _GROUP_THREADS * _gradient_registers(network))


def _groups_with_gradients_in_registers(work: Workspace, network: NetworkSpec) -> int:
    """Zero if not even one fits."""
    registers = _gradient_registers(network) + _working_registers(network, backward=True)
    if registers > 256:
        return 0
    room = work.limits.shared_bytes - 2 * network.n_params
    return max(min(_count_groups(registers), room // (_group_bytes(network) + _MAXIMA_BYTES)), 0)


def _allocate_spills(
    work: Workspace, network: NetworkSpec, tiles_per_round: int
) -> tuple[Slot, ...]:
    n_tiles = tiles_per_round * ceil_div(work.capacity // _TILE_ROWS, tiles_per_round)
    sign_bytes = 4 * _GROUP_THREADS * network.n_hidden_layers * ceil_div(network.n_neurons, 64)
    stash_bytes = _stash_bytes(network) - network.n_inputs * _COLUMN_BYTES
    return tuple(work.allocate(n_tiles * size) for size in (stash_bytes, sign_bytes, 4))


@dataclass(frozen=True)
class _Weights:
    type: str
    source: Slot
    shared_bytes: int
    launches: list[Launch]


def _plan_weights(
    work: Workspace, network: NetworkSpec, room: int, *, backward: bool, tail: bool
) -> _Weights:
    shape, all_bytes = _shape_type(work, network), 2 * network.n_params
    if all_bytes <= room:
        return _Weights(template("ResidentWeights", shape), PARAMS, all_bytes, [])
    widest_chunk = min(_CHUNK_COLUMNS, max(network.n_inputs, network.n_padded_outputs))
    hidden = network.n_neurons if network.n_hidden_layers > 1 else 0
    slot_bytes = 2 * network.n_neurons * max(hidden, widest_chunk)
    n_slots = min(room // slot_bytes, 2)
    panels = work.allocate(all_bytes)
    blocks = ceil_div(network.n_params // 8, 256), 1
    pack = Launch("pack_weights", template("PackWeights", shape), blocks, 256, (PARAMS, panels))
    streamed = template("StreamedWeights", shape, n_slots, backward, tail)
    return _Weights(streamed, panels, n_slots * slot_bytes, [pack])


@dataclass(frozen=True)
class _SecondPass:
    """How mlp_weight_gradient is cut up."""

    n_groups: int
    n_stages: int
    shared_bytes: int
    n_pieces: int
    n_parts: int

    @classmethod
    def of(cls, work: Workspace, network: NetworkSpec) -> _SecondPass:
        width, room = network.n_neurons, work.limits.shared_bytes
        n_groups = 2 if width > 64 else 1
        stage_bytes = (width + 64 * n_groups) * _COLUMN_BYTES
        n_stages = min(room // stage_bytes, 4)
        columns = [
            network.n_inputs,
            *[width] * (network.n_hidden_layers - 1),
            network.n_padded_outputs,
        ]
        n_pieces = sum(ceil_div(n, 64 * n_groups) for n in columns)
        n_resident = work.limits.n_multiprocessors * (room // (n_stages * stage_bytes))
        n_parts = max(1, min(n_resident // n_pieces, work.capacity // (4 * _TILE_ROWS)))
        return cls(n_groups, n_stages, n_stages * stage_bytes, n_pieces, n_parts)

    def launch(self, work: Workspace, shape: str, gradients: Argument) -> Launch:
        return Launch(
            "mlp_weight_gradient",
            template("MlpWeightGradient", shape, encoding_type(work), self.n_groups, self.n_stages),
            (self.n_parts, self.n_pieces),
            self.n_groups * _GROUP_THREADS,
            (work.batch, gradients),
            self.shared_bytes,
            ENCODING_HEADERS,
        )
