"""Weight gradients from stashes in global memory: what those hold, and the pass that reads them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from fusefield.cuda.encodings.tree import ENCODING_HEADERS, encoding_type
from fusefield.cuda.fused import mlp_budget as budget
from fusefield.cuda.fused.mlp_budget import COLUMN_BYTES, GROUP_THREADS, StashedInputs
from fusefield.cuda.fused.mlp_layout import (
    MASK_BITS,
    MAX_STAGES,
    allocate_partials,
    count_tiles,
    most_shares,
    recorder_types,
)
from fusefield.cuda.fused.mlp_rebuilding import rebuilt_layers, sum_around
from fusefield.cuda.launch import Launch, Struct, ceil_div, template
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.workspace import Workspace
from fusefield.cuda.updates.reduction import Partials
from fusefield.specs.network import NetworkSpec

_FIRST_MATRIX_SHARES = 3


@dataclass(frozen=True)
class Spill:
    """The hidden layers that are rebuilt, and those whose activations or deltas are left out."""

    network: NetworkSpec
    inputs: StashedInputs
    rebuilt: tuple[int, ...]
    without_values: tuple[int, ...]
    without_deltas: tuple[int, ...]

    @property
    def activation_bytes(self) -> int:
        """Of a tile, with its signs."""
        network = self.network
        whole = budget.record_bytes(network, 0, network.n_hidden_layers, self.inputs, False)
        left_out = network.n_neurons * len(self.without_values) * COLUMN_BYTES
        return whole - budget.spilled_delta_bytes(network) - left_out

    @property
    def delta_bytes(self) -> int:
        """Slopes wait in the place of deltas, so they need it in any case."""
        network = self.network
        n_layers = len(self.without_deltas) * network.hidden.has_slope_in_value
        return budget.spilled_delta_bytes(network) - n_layers * network.n_neurons * COLUMN_BYTES

    def type(self, work: Workspace) -> str:
        masks = (sum(1 << i for i in each) for each in (self.without_values, self.without_deltas))
        types = recorder_types(work, self.network)
        return template("SpilledGradients", *types, *self.inputs, *(f"{m}u" for m in masks))


def plan_spill(work: Workspace, network: NetworkSpec, wants_weights: bool = True) -> Spill:
    """Activations that a forward pass has kept serve any backward pass."""
    every = tuple(range(min(network.n_hidden_layers, MASK_BITS)))
    if not (wants_weights or work.keeps_activations):
        return Spill(network, budget.NO_INPUTS, (), every, every)
    rebuilt = () if work.is_dual else rebuilt_layers(network, work.limits)
    spared = 2 * len(rebuilt) * network.n_neurons - network.n_inputs * (0 in rebuilt)
    spared_bytes = spared * COLUMN_BYTES * count_tiles(work)
    if spared_bytes < tuning.MIN_REBUILT_BYTES * work.limits.n_multiprocessors:
        rebuilt = ()
    needs_outputs = work.keeps_activations and network.output_activation != "None"
    last = network.n_hidden_layers - 1
    without_values = tuple(i for i in rebuilt if not (needs_outputs and i == last))
    inputs = budget.stashed_inputs(network, 0, last + 1, 0 in rebuilt, work.is_dual)
    return Spill(network, inputs, rebuilt, without_values, rebuilt if wants_weights else every)


def second_pass(
    work: Workspace, spill: Spill, gradients: Struct
) -> tuple[list[Launch], list[Partials]]:
    """A launch for each run of matrices between rebuilt layers, and one for all of those."""
    network = spill.network
    bounds = [-2, *spill.rebuilt, len(network.matrices)]
    planned = [
        _by_pieces(work, spill, gradients, before + 2, after)
        for before, after in itertools.pairwise(bounds)
        if before + 2 < after
    ]
    if spill.rebuilt:
        planned.append(sum_around(work, network, spill.rebuilt, spill.type(work), gradients))
    return [launch for launch, _ in planned], [each for _, own in planned for each in own]


def _by_pieces(
    work: Workspace, spill: Spill, gradients: Struct, first: int, end: int
) -> tuple[Launch, list[Partials]]:
    network, room = spill.network, work.limits.shared_bytes
    n_groups = 2 if network.n_neurons > 64 else 1
    stage_bytes = (network.n_neurons + 64 * n_groups) * COLUMN_BYTES
    n_stages = min(room // stage_bytes, MAX_STAGES)
    n_pieces = sum(_count_pieces(network, layer, 64 * n_groups) for layer in range(first, end))
    n_resident = work.limits.n_multiprocessors * min(room // (n_stages * stage_bytes), 3)
    n_shares = min(max(n_resident // n_pieces, 1), most_shares(work))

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


def _count_pieces(network: NetworkSpec, layer: int, piece_columns: int) -> int:
    n_rows, n_columns = network.matrices[layer]
    of_inputs = ceil_div(network.n_inputs, piece_columns)
    if layer == 0:  # the columns of a skip connection have the same gradient as the others
        return of_inputs * _FIRST_MATRIX_SHARES
    if layer == network.n_hidden_layers:
        return ceil_div(n_rows, piece_columns) * ceil_div(n_columns, network.n_neurons)
    return ceil_div(n_rows, piece_columns) + of_inputs * (layer in network.skip_connections)
