"""What the fused network needs in registers and shared memory, and which strategy that allows.

Weight gradients are cheapest in registers. If they do not fit, the backward kernel runs once for
each range of matrices that does. Each run repeats the forward pass, so beyond a few it is cheaper
to spill activations and deltas to global memory and multiply them in a second kernel.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from fusefield.cuda.launch import Limits, ceil_div
from fusefield.cuda.planning import tuning
from fusefield.specs.network import NetworkSpec

TILE_ROWS = 64
GROUP_THREADS = 128
CHUNK_COLUMNS = 64
COLUMN_BYTES = 2 * TILE_ROWS
MAXIMA_BYTES = 32  # per group, for MlpBackward::group_max
_REGISTERS = 2**16
MAX_REGISTERS_PER_THREAD = 256
SPARE_REGISTERS = 32  # for addresses and counters
MAX_GROUPS = 6
_MAX_RUNS = 4  # each is a kernel to compile
_MAX_MATRICES = 32


class StashedInputs(NamedTuple):
    """A stash's copies of the network's inputs; see StashLayout."""

    has_first: bool
    n_repeats: int


NO_INPUTS = StashedInputs(False, 0)


@dataclass(frozen=True)
class Run:
    """One run of the backward kernel, for matrices `first` to `last`, or none if that is -1."""

    first: int
    last: int
    n_groups: int
    group_bytes: int
    in_place: bool = False  # deltas overwrite activations; see GradientsInRegisters
    inputs: StashedInputs = NO_INPUTS


def count_groups(registers_per_thread: int) -> int:
    # With nothing to spare ptxas serialises wgmma, which costs more than a group gains.
    allotted = min(8 * ceil_div(registers_per_thread, 8) + 8, MAX_REGISTERS_PER_THREAD)
    return min(_REGISTERS // (GROUP_THREADS * allotted), MAX_GROUPS)


def forward_registers(network: NetworkSpec, n_tiles: int = 1) -> int:
    """A thread's need: a layer in both precisions, or in one of them beside a chunk."""
    width = network.n_neurons
    inputs, outputs = min(network.n_inputs, CHUNK_COLUMNS), _output_chunk(network)
    at_end = outputs + inputs * (network.n_hidden_layers in network.skip_connections)
    needed = max(3 * width // 4, width // 2 + inputs // 2, width // 4 + at_end // 2)
    return n_tiles * needed + SPARE_REGISTERS


def holds_two_tiles(network: NetworkSpec, has_grids: bool) -> bool:
    """In a forward pass. Skip connections and the next tiles' features keep inputs beside them."""
    chunk = min(network.n_inputs, CHUNK_COLUMNS)
    inputs = chunk // 2 * has_grids + chunk * bool(network.skip_connections)
    addresses = SPARE_REGISTERS  # those of the second tile
    return forward_registers(network, 2) + inputs + addresses <= MAX_REGISTERS_PER_THREAD


def backward_registers(network: NetworkSpec, keeps_signs: bool) -> int:
    """The same without weight gradients. Gates take a register a pair, unless they are bits."""
    width = network.n_neurons
    gates = 0 if keeps_signs else width // 4
    outputs = width // 4 + 3 * _output_chunk(network) // 2
    outputs += width // 2 if network.n_padded_outputs > CHUNK_COLUMNS else 0
    return max(forward_registers(network), max(3 * width // 4 + gates, outputs) + SPARE_REGISTERS)


def bias_bytes(network: NetworkSpec) -> int:
    """All biases stay in shared memory; see weights.cuh."""
    return 16 * (network.n_biases + 128) * network.bias


def stashed_inputs(
    network: NetworkSpec, first: int, last: int, for_first_matrix: bool, is_dual: bool
) -> StashedInputs:
    n_skips = sum(max(first, 1) <= i <= last for i in network.skip_connections)
    return StashedInputs(for_first_matrix or (n_skips > 0 and not is_dual), n_skips * is_dual)


def record_bytes(
    network: NetworkSpec, first: int, last: int, inputs: StashedInputs, in_shared: bool
) -> int:
    """A tile's stash and signs; see recorder.cuh."""
    width, n_layers = network.n_neurons, network.n_hidden_layers
    last_delta = last if network.hidden.has_slope_in_value else max(last, n_layers - 1)
    columns = network.n_inputs * sum(inputs)
    columns += width * (max(last - max(first - 1, 0), 0) + last_delta - first)
    columns += network.n_padded_outputs if last_delta == n_layers else width
    sign_words = n_layers * ceil_div(width, 64) * keeps_signs(network, first, last, in_shared)
    return columns * COLUMN_BYTES + 4 * GROUP_THREADS * sign_words


def spilled_delta_bytes(network: NetworkSpec) -> int:
    """The part of a spilled tile's record that its backward pass writes."""
    return (network.n_neurons * network.n_hidden_layers + network.n_padded_outputs) * COLUMN_BYTES


def keeps_signs(network: NetworkSpec, first: int, last: int, in_shared: bool) -> bool:
    whole = in_shared and first == 0 and last == network.n_hidden_layers
    return network.hidden.has_slope_in_value and network.hidden.slope_bits == 1 and not whole


@functools.lru_cache(maxsize=256)
def runs_in_registers(
    network: NetworkSpec, limits: Limits, is_dual: bool = False, n_rebuilt: int = 0
) -> tuple[Run, ...] | None:
    """The cheapest way to keep weight gradients in registers, or None if spilling is cheaper."""
    n_matrices = network.n_hidden_layers + 1
    if n_matrices > _MAX_MATRICES:
        return None
    sizes = [rows * columns for rows, columns in network.matrices]
    run_for = functools.cache(functools.partial(plan_run, network, limits, is_dual))

    def cost(run: Run) -> float:
        """In multiply-adds per sample: forward, backward, and the gradients themselves."""
        products = sum(sizes) + sum(sizes[run.first + 1 :]) + sum(sizes[run.first : run.last + 1])
        inputs_and_loss = 128 * network.n_neurons
        return (products + inputs_and_loss) * tuning.SLOWDOWN_BY_GROUPS.get(run.n_groups, 1)

    options = []
    for n_cuts in range(_MAX_RUNS):
        for cuts in itertools.combinations(range(1, n_matrices), n_cuts):
            bounds = itertools.pairwise((0, *cuts, n_matrices))
            runs = tuple(run_for(first, end - 1) for first, end in bounds)
            if all(run.n_groups for run in runs):
                options.append(runs)
    best = min(options, key=lambda runs: sum(map(cost, runs)), default=None)
    spill_cost = _spill_cost(network, limits, is_dual)
    if limits.arch == 90 and n_rebuilt >= 2:
        spill_cost *= tuning.SPILL_SHARE_IF_REBUILT
    return best if best and sum(map(cost, best)) < spill_cost else None


def _spill_cost(network: NetworkSpec, limits: Limits, is_dual: bool) -> float:
    """The multiply-adds that take as long as writing and reading a sample's stash."""
    inputs = stashed_inputs(network, 0, network.n_hidden_layers, False, is_dual)
    n_bytes = 2 * record_bytes(network, 0, network.n_hidden_layers, inputs, False) / TILE_ROWS
    per_neuron = tuning.SPILL_COST_WITH_WGMMA if limits.arch == 90 else tuning.SPILL_COST_WITH_MMA
    per_byte = min(network.n_neurons, tuning.BUSY_WIDTH) * per_neuron
    return max(n_bytes * per_byte, 4 * network.n_weights) + 128 * network.n_neurons


def plan_run(
    network: NetworkSpec,
    limits: Limits,
    is_dual: bool,
    first: int,
    last: int,
    has_tail: bool = True,
) -> Run:
    """It has no groups if not even one fits."""
    matrices = network.matrices[first : last + 1]
    gradients = sum(8 * ceil_div(rows * columns // 256, 4) for rows, columns in matrices)
    inputs = stashed_inputs(network, first, last, first == 0 <= last, is_dual)
    stash_bytes = record_bytes(network, first, last, inputs, True)
    summed = [rows * network.bias for rows, _ in matrices]
    if network.bias and limits.arch == 90 and network.n_neurons % 64 == 0:  # see `ones_columns`
        summed = summed[network.n_hidden_layers - first :]  # the others fit in spare registers
        stash_bytes += 8 * COLUMN_BYTES * (sum(inputs) + len(matrices) - (first == 0 <= last))
    gradients += 4 * ceil_div(sum(summed), 512)
    registers = gradients + backward_registers(network, keeps_signs(network, first, last, True))
    room = max(limits.shared_bytes - 2 * network.n_weights - bias_bytes(network), 0)
    most_groups = count_groups(registers) if registers <= MAX_REGISTERS_PER_THREAD else 0
    if (
        limits.arch == 90
        and not (is_dual or has_tail)
        and 3 * GROUP_THREADS * registers <= _REGISTERS
    ):
        most_groups = max(most_groups, 3)  # so lean a kernel needs no spare registers

    def run(in_place: bool) -> Run:
        overlap = in_place * max(last - first, 0) * network.n_neurons * COLUMN_BYTES
        group_bytes = stash_bytes - overlap
        n_groups = min(most_groups, room // (group_bytes + MAXIMA_BYTES))
        return Run(first, last, n_groups, group_bytes, in_place, inputs)

    apart, in_place = run(False), run(True)
    pays = in_place.n_groups >= max(tuning.MIN_GAIN_IN_GROUPS * apart.n_groups, 1)
    return in_place if pays and _may_overlap(network, limits) else apart


def _may_overlap(network: NetworkSpec, limits: Limits) -> bool:
    """Slopes need the deltas' own place, and Hopper's wgmma is best left in one run."""
    return limits.arch != 90 and network.hidden.has_slope_in_value


def _output_chunk(network: NetworkSpec) -> int:
    return min(network.n_padded_outputs, CHUNK_COLUMNS)
