"""Launches of src/kernels/mlp_neuron_gradient.cu.

Moving a layer's stash takes longer than computing it again. So wherever registers allow, a hidden
layer is *rebuilt* from its two neighbours, by the kernel that sums the matrices on both its sides.
"""

from __future__ import annotations

from typing import NamedTuple

from fusefield.cuda.fused import mlp_budget as budget
from fusefield.cuda.fused.mlp_budget import COLUMN_BYTES, GROUP_THREADS, TILE_ROWS
from fusefield.cuda.fused.mlp_layout import (
    MASK_BITS,
    MAX_STAGES,
    allocate_partials,
    most_shares,
    recorder_types,
)
from fusefield.cuda.launch import Launch, Limits, Struct, ceil_div, template
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace
from fusefield.cuda.updates.reduction import Partials
from fusefield.specs.network import NetworkSpec

_GROUPS = 2


class _Sides(NamedTuple):
    """The weights that mlp_neuron_gradient.cu sums for each neuron of a hidden layer."""

    incoming: int
    outgoing: int
    skipping: int
    next_skipping: int

    @property
    def next_sums(self) -> int:
        """Those for `next_skipping`, of which the last matrix may have fewer than a group."""
        return self.next_skipping * min(self.outgoing, TILE_ROWS) // TILE_ROWS


def rebuilt_layers(network: NetworkSpec, limits: Limits) -> tuple[int, ...]:
    """As many as possible, of which no two are neighbours."""
    layers: tuple[int, ...] = ()
    for layer in reversed(range(min(network.n_hidden_layers, MASK_BITS))):
        if layer + 1 not in layers and _samples_at_once(network, limits, layer):
            layers = layer, *layers
    return layers


def sum_around(
    work: Workspace,
    network: NetworkSpec,
    layers: tuple[int, ...],
    stash_type: str,
    gradients: Struct,
) -> tuple[Launch, list[Partials]]:
    """The gradients of the matrices on both sides of each of these rebuilt layers."""
    types, sizes = zip(
        *(_neuron_sums(work, network, stash_type, layer) for layer in layers), strict=True
    )
    kinds = list(dict.fromkeys(types))
    blocks_per_share = ceil_div(network.n_neurons, TILE_ROWS * _GROUPS)
    shares = _deal_shares(work, network, layers, blocks_per_share)
    partials: list[Partials] = []
    jobs, n_blocks = [], 0
    for layer, kind, n_shares in zip(layers, types, shares, strict=True):
        weights, biases = allocate_partials(work, network, (layer, layer + 2), n_shares)
        job: Struct = dict(
            partials=weights.sums,
            bias_partials=biases.sums,
            first_block=n_blocks,
            n_shares=n_shares,
        )
        jobs.append(job | dict(layer=layer, kind=kinds.index(kind)))
        partials += weights, biases
        n_blocks += n_shares * blocks_per_share
    launch = Launch(
        "mlp_neuron_gradient",
        template("MlpNeuronGradient", len(jobs), *kinds),
        (n_blocks, 1),
        _GROUPS * GROUP_THREADS,
        dict(n_samples=SLOTS.n_samples, params=SLOTS.params, gradients=gradients, jobs=tuple(jobs)),
        max(sizes),
    )
    return launch, partials


def _sides_of(network: NetworkSpec, layer: int) -> _Sides:
    skipping = (network.n_inputs * (i in network.skip_connections) for i in (layer, layer + 1))
    return _Sides(network.matrices[layer][1], network.matrices[layer + 1][0], *skipping)


def _samples_at_once(network: NetworkSpec, limits: Limits, layer: int) -> int:
    """How many fit in registers beside a layer's sums, or 0 if it is better stashed."""
    sides = _sides_of(network, layer)
    n_weights = sides.incoming + sides.outgoing
    if network.n_neurons <= TILE_ROWS:  # one of the kernel's two groups would have no neurons
        return 0
    if sides.next_skipping and sides.outgoing > network.n_neurons:  # no group has those rows
        return 0
    if limits.arch == 86 and n_weights > tuning.MAX_WEIGHTS_TO_REBUILD_SLOWLY:
        return 0
    room = budget.MAX_REGISTERS_PER_THREAD - budget.SPARE_REGISTERS
    room -= (n_weights + sides.next_sums) // 2
    per_sample = 0.25 * (not network.hidden.has_slope_in_value)
    if limits.arch != 90:  # the weights are in registers too
        return 32 * (n_weights // 4 + 32 * (per_sample + 0.75) <= room)
    # Half tiles gain nothing where a layer takes several blocks.
    choices = (64, 32) if network.n_neurons <= _GROUPS * TILE_ROWS else (64,)
    return next((n for n in choices if n * (per_sample + 1) <= room), 0)


def _neuron_sums(
    work: Workspace, network: NetworkSpec, stash_type: str, layer: int
) -> tuple[str, int]:
    """A layer's type, and its bytes of shared memory."""
    limits, sides = work.limits, _sides_of(network, layer)
    n_weights = sides.incoming + sides.outgoing
    stage_bytes = (n_weights + (0 if sides.skipping else sides.next_skipping)) * COLUMN_BYTES
    weight_bytes = _GROUPS * n_weights * COLUMN_BYTES * (limits.arch == 90)
    n_stages = min((limits.shared_bytes - weight_bytes) // stage_bytes, MAX_STAGES)
    shared_bytes = n_stages * stage_bytes + weight_bytes
    types = *recorder_types(work, network)[:2], stash_type
    sizes = _samples_at_once(network, limits, layer), _GROUPS, n_stages, shared_bytes
    return template("NeuronSums", *types, *sides, *sizes), shared_bytes


def _deal_shares(
    work: Workspace, network: NetworkSpec, layers: tuple[int, ...], blocks_per_share: int
) -> list[int]:
    """Each further share goes to the layer that would end last."""
    has_wgmma = work.limits.arch == 90

    def cost(layer: int) -> int:
        sides = _sides_of(network, layer)
        n_rounds = TILE_ROWS // _samples_at_once(network, work.limits, layer)
        waits = n_rounds * tuning.WAIT_IN_WEIGHTS + sides.skipping // 2
        return sides.incoming + sides.outgoing + sides.next_skipping + waits * has_wgmma

    costs = list(map(cost, layers))
    shares = [1] * len(costs)
    for _ in range(work.limits.n_multiprocessors // blocks_per_share - len(costs)):
        shares[max(range(len(costs)), key=lambda i: costs[i] / shares[i])] += 1
    return [min(n, most_shares(work)) for n in shares]
