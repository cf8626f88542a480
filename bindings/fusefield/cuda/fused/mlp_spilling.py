"""Weight gradients from stashes in global memory: what those hold, and the kernels that read them.

Moving a layer's stash takes longer than computing it again. So wherever registers allow, a hidden
layer is *rebuilt* from its two neighbours, by the kernel that sums the matrices on both its sides.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from fusefield.cuda.encodings.tree import ENCODING_HEADERS, encoding_type
from fusefield.cuda.fused import mlp_budget as budget
from fusefield.cuda.fused.mlp_budget import COLUMN_BYTES, GROUP_THREADS, TILE_ROWS
from fusefield.cuda.fused.mlp_layout import allocate_partials, count_tiles, recorder_types
from fusefield.cuda.launch import Launch, Limits, Struct, ceil_div, template
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace
from fusefield.cuda.updates.reduction import Partials
from fusefield.specs.network import NetworkSpec

_FIRST_MATRIX_SHARES = 3
_MAX_STAGES = 4
_MIN_TILES_PER_BLOCK = 4
_MASK_BITS = 32  # later layers are always stashed


@dataclass(frozen=True)
class Spill:
    """The hidden layers that are rebuilt, and those whose activations or deltas are left out."""

    network: NetworkSpec
    rebuilt: tuple[int, ...]
    without_values: tuple[int, ...]
    without_deltas: tuple[int, ...]

    @property
    def activation_bytes(self) -> int:
        """Of a tile, with its signs."""
        network = self.network
        whole = budget.record_bytes(network, 0, network.n_hidden_layers, in_shared=False)
        more = network.n_inputs * (0 in self.rebuilt) - network.n_neurons * len(self.without_values)
        return whole - budget.spilled_delta_bytes(network) + more * COLUMN_BYTES

    @property
    def delta_bytes(self) -> int:
        """Slopes wait in the place of deltas, so they need it in any case."""
        network = self.network
        n_layers = len(self.without_deltas) * network.hidden.has_slope_in_value
        return budget.spilled_delta_bytes(network) - n_layers * network.n_neurons * COLUMN_BYTES

    def type(self, work: Workspace) -> str:
        masks = (sum(1 << i for i in each) for each in (self.without_values, self.without_deltas))
        types = recorder_types(work, self.network)
        return template("SpilledGradients", *types, 0 in self.rebuilt, *(f"{m}u" for m in masks))


def plan_spill(work: Workspace, network: NetworkSpec, wants_weights: bool = True) -> Spill:
    """Activations that a forward pass has kept serve any backward pass."""
    every = tuple(range(min(network.n_hidden_layers, _MASK_BITS)))
    if not (wants_weights or work.keeps_activations):
        return Spill(network, (), every, every)
    rebuilt = () if work.is_dual else rebuilt_layers(network, work.limits)
    spared = 2 * len(rebuilt) * network.n_neurons - network.n_inputs * (0 in rebuilt)
    spared_bytes = spared * COLUMN_BYTES * count_tiles(work)
    if spared_bytes < tuning.MIN_REBUILT_BYTES * work.limits.n_multiprocessors:
        rebuilt = ()
    needs_outputs = work.keeps_activations and network.output_activation != "None"
    last = network.n_hidden_layers - 1
    without_values = tuple(i for i in rebuilt if not (needs_outputs and i == last))
    return Spill(network, rebuilt, without_values, rebuilt if wants_weights else every)


def rebuilt_layers(network: NetworkSpec, limits: Limits) -> tuple[int, ...]:
    """As many as possible, of which no two are neighbours."""
    layers: tuple[int, ...] = ()
    for layer in reversed(range(min(network.n_hidden_layers, _MASK_BITS))):
        if layer + 1 not in layers and budget.can_rebuild(network, limits, layer):
            layers = layer, *layers
    return layers


def second_pass(
    work: Workspace, spill: Spill, gradients: Struct
) -> tuple[list[Launch], list[Partials]]:
    """A launch for each run of matrices that are summed alike."""
    network = spill.network

    def sides_around(matrix: int) -> tuple[int, int] | None:
        layers = (i for i in (matrix - 1, matrix) if i in spill.rebuilt)
        return next((budget.neuron_sides(network, i) for i in layers), None)

    launches, partials = [], []
    for sides, run in itertools.groupby(range(len(network.matrices)), sides_around):
        matrices = list(run)
        plan = _by_neurons if sides else _by_pieces
        launch, own = plan(work, spill, gradients, matrices[0], matrices[-1] + 1)
        launches.append(launch)
        partials += own
    return launches, partials


def _count_groups(network: NetworkSpec) -> int:
    return 2 if network.n_neurons > 64 else 1


def _count_shares(work: Workspace, n_resident: int, n_jobs: int) -> int:
    return max(1, min(n_resident // n_jobs, count_tiles(work) // _MIN_TILES_PER_BLOCK))


def _by_neurons(
    work: Workspace, spill: Spill, gradients: Struct, first: int, end: int
) -> tuple[Launch, list[Partials]]:
    network, limits = spill.network, work.limits
    sides, n_groups = budget.neuron_sides(network, first), _count_groups(network)
    stage_bytes = sum(sides) * COLUMN_BYTES
    weight_bytes = n_groups * stage_bytes * (limits.arch == 90)
    n_stages = min((limits.shared_bytes - weight_bytes) // stage_bytes, _MAX_STAGES)
    shared_bytes = n_stages * stage_bytes + weight_bytes
    n_jobs = (end - first) // 2 * ceil_div(network.n_neurons, TILE_ROWS * n_groups)
    n_shares = _count_shares(work, limits.n_multiprocessors, n_jobs)
    partials = allocate_partials(work, network, (first, end), n_shares)
    gradients = gradients | dict(partials=partials[0].sums, bias_partials=partials[1].sums)
    types = *recorder_types(work, network)[:2], spill.type(work)
    launch = Launch(
        "mlp_neuron_gradient",
        template("MlpNeuronGradient", *types, *sides, n_groups, n_stages, shared_bytes),
        (n_shares, n_jobs),
        n_groups * GROUP_THREADS,
        dict(
            n_samples=SLOTS.n_samples, params=SLOTS.params, gradients=gradients, first_layer=first
        ),
        shared_bytes,
    )
    return launch, partials


def _by_pieces(
    work: Workspace, spill: Spill, gradients: Struct, first: int, end: int
) -> tuple[Launch, list[Partials]]:
    network, room = spill.network, work.limits.shared_bytes
    n_groups = _count_groups(network)
    stage_bytes = (network.n_neurons + 64 * n_groups) * COLUMN_BYTES
    n_stages = min(room // stage_bytes, _MAX_STAGES)
    columns = [*(n for _, n in network.matrices[:-1]), network.n_padded_outputs]
    n_pieces = sum(
        ceil_div(columns[i], 64 * n_groups) * (1 if i else _FIRST_MATRIX_SHARES)
        for i in range(first, end)
    )
    n_resident = work.limits.n_multiprocessors * min(room // (n_stages * stage_bytes), 3)
    n_shares = _count_shares(work, n_resident, n_pieces)

    later = max(first, 1)
    of_first = allocate_partials(work, network, (first, later), n_shares * _FIRST_MATRIX_SHARES)
    of_later = allocate_partials(work, network, (later, end), n_shares)
    partials = [of_first[0], of_later[0], of_first[1], of_later[1]]
    names = "first_partials", "later_partials", "first_bias_partials", "later_bias_partials"
    sums = {name: each.sums for name, each in zip(names, partials, strict=True)}
    sizes = dict(n_later_weights=of_later[0].n_params, n_later_biases=of_later[1].n_params)
    shape = recorder_types(work, network)[0]
    types = shape, encoding_type(work.spec, work.dtype), spill.type(work)
    launch = Launch(
        "mlp_weight_gradient",
        template("MlpWeightGradient", *types, n_groups, n_stages, _FIRST_MATRIX_SHARES),
        (n_shares, n_pieces),
        n_groups * GROUP_THREADS,
        dict(batch=work.batch, gradients=gradients, **sums, **sizes, first_layer=first),
        n_stages * stage_bytes,
        ENCODING_HEADERS,
    )
    return launch, partials
