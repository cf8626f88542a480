"""What the fused network's kernels agree on: its types, its tiles and its partial sums."""

from __future__ import annotations

from fusefield.cuda.fused.mlp_budget import TILE_ROWS
from fusefield.cuda.launch import NULL, Argument, Struct, template
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.workspace import Workspace
from fusefield.cuda.updates.reduction import Partials
from fusefield.specs.network import NetworkSpec

MASK_BITS = 32  # layers from this one on are always stashed
MAX_STAGES = 4  # the tiles that a block holds while it sums spilled ones
_MIN_TILES_PER_BLOCK = 4


def shape_type(storage: str, network: NetworkSpec) -> str:
    sizes = network.n_inputs, network.n_neurons, network.n_hidden_layers, network.n_outputs
    return template("Shape", storage, *sizes, network.bias, *network.skip_connections)


def recorder_types(work: Workspace, network: NetworkSpec) -> tuple[str, str, str]:
    return (
        shape_type(work.storage_type, network),
        activation_type(network, network.activation),
        work.real_type,
    )


def gradient_arguments(verdicts: Argument = NULL, **given: Argument) -> Struct:
    """A `WeightGradientArgs`."""
    names = "partials", "bias_partials", "activations", "deltas", "exponents"
    return dict.fromkeys(names, NULL) | given | dict(verdicts=verdicts)


def count_tiles(work: Workspace) -> int:
    return work.capacity // (TILE_ROWS // 2 if work.is_dual else TILE_ROWS)


def most_shares(work: Workspace) -> int:
    """Among how many blocks the spilled tiles are worth dividing."""
    return max(count_tiles(work) // _MIN_TILES_PER_BLOCK, 1)


def allocate_partials(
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
