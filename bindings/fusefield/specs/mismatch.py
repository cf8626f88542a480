"""Why stored parameters do not fit a model: the one change that would give their number."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusefield.specs.columns import constants_of
from fusefield.specs.encoding import Composite, EncodingSpec
from fusefield.specs.grid import FEATURE_COUNTS, Grid, uncapped_entries
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import PADDING, NetworkSpec

# Each is a cause, and how many parameters it would add to the model.
_Changes = Iterator[tuple[str, int]]

_USUAL_WIDTHS = (16, 32, 64, 128, 256, 512)
_USUAL_DEPTHS = range(17)


def explain_size_mismatch(spec: ModelSpec, n_found: int) -> str:
    surplus = n_found - spec.n_params
    causes = [cause for cause, change in _changes(spec) if change == surplus]
    is_open = not causes
    if spec.network:
        changes = *_key_changes(spec.network), *_input_changes(spec.network, spec.encoding)
        causes += [cause for cause, change in changes if change == surplus]
    if not causes or (is_open and _could_be_inputs_or_outputs(spec, surplus)):
        causes.append(_vague_cause(spec, surplus))
    cause = ", or ".join(dict.fromkeys(causes))
    return (
        f"this model has {spec.n_params:,} parameters, but {n_found:,} were stored."
        f" They are probably from {cause}."
    )


def _changes(spec: ModelSpec) -> _Changes:
    yield from _grid_changes(spec.grids)
    if len(spec.grids) > 1:
        for grid in spec.grids:
            yield from _grid_changes((grid,))
    if spec.network:
        yield from _network_changes(spec.network)
    if spec.network and spec.grids:
        yield "the encoding alone", -spec.n_network_params
        yield "the network alone", spec.n_network_params - spec.n_params


def _grid_changes(grids: tuple[Grid, ...]) -> _Changes:
    hashed = [grid for grid in grids if grid.type == "Hash"]
    for log2_size in range(33):
        change = sum(_size_with_table(grid, 2**log2_size) - grid.n_params for grid in hashed)
        is_unreached = log2_size == 32 or all(
            _size_with_table(grid, 2**log2_size) == _size_with_table(grid, 2**32) for grid in hashed
        )
        yield f"a grid with log2_hashmap_size {log2_size}{' or more' * is_unreached}", change
        if is_unreached:
            break

    n_entries = sum(level.n_entries for grid in grids for level in grid.levels)
    for n_features in FEATURE_COUNTS:
        change = n_features * n_entries - sum(grid.n_params for grid in grids)
        yield f"a grid with n_features_per_level {n_features}", change

    if len(grids) == 1:
        (grid,) = grids
        end = grid.levels[0].first_param + grid.n_params
        for n_levels, level in enumerate(grid.levels[1:], start=1):
            yield f"a grid with n_levels {n_levels}", level.first_param - end


def _size_with_table(grid: Grid, max_entries: int) -> int:
    sizes = (uncapped_entries(grid.resolutions_of(level)) for level in grid.levels)
    return grid.n_features_per_level * sum(min(size, max_entries) for size in sizes)


def _network_changes(network: NetworkSpec) -> _Changes:
    for width in _USUAL_WIDTHS:
        change = replace(network, n_neurons=width).n_params - network.n_params
        yield f"a network with n_neurons {width}", change
    for depth in _USUAL_DEPTHS:
        change = replace(network, n_hidden_layers=depth).n_params - network.n_params
        yield f"a network with n_hidden_layers {depth}", change
    if network.otype == "CutlassMLP" and not (network.bias or network.skip_connections):
        cause = "tiny-cuda-nn before 1.6, whose CutlassMLP pads to multiples of 8 instead of 16"
        for n_inputs in (network.n_inputs, network.n_inputs - 8):
            narrower = replace(network, n_inputs=n_inputs)
            spare_rows = (network.n_padded_outputs - network.n_outputs) // 8 * 8
            n_params = narrower.n_weights - spare_rows * narrower.matrices[-1][1]
            yield cause, n_params - network.n_params


def _key_changes(network: NetworkSpec) -> _Changes:
    """The keys that tiny-cuda-nn lacks, and ignores."""
    bias = f'a network {"without" if network.bias else "with"} "bias"'
    yield bias, replace(network, bias=not network.bias).n_params - network.n_params
    skips = network.skip_connections
    if skips:
        plain = replace(network, skip_connections=())
        yield "a network without skip_connections", plain.n_params - network.n_params
        if network.bias:
            yield f"{bias} or skip_connections", plain.n_weights - network.n_params
    for i, (rows, _) in enumerate(network.matrices):
        which = "the last" if i == network.n_hidden_layers else "a hidden"
        if i not in skips:
            yield (
                f"a network with another skip connection, to {which} layer",
                rows * network.n_inputs,
            )
        elif len(skips) > 1:
            yield (
                f"a network with one skip connection fewer, to {which} layer",
                -rows * network.n_inputs,
            )


def _input_changes(network: NetworkSpec, encoding: EncodingSpec) -> _Changes:
    """The inputs that "include_input" adds count only where they outgrow the padding."""
    grids = [leaf for leaf in encoding.leaves if isinstance(leaf, Grid)]
    n_included = _count_included_inputs(encoding)
    n_added = -n_included or sum(len(grid.inputs) for grid in grids)
    width = encoding.width - len(constants_of(encoding)) + n_added
    change = replace(network, n_inputs=width + -width % PADDING).n_params - network.n_params
    if change * n_added > 0:
        yield f"a grid {'without' if n_included else 'with'} include_input", change


def _count_included_inputs(node: EncodingSpec) -> int:
    if not isinstance(node, Composite):
        return 0
    if node.is_grid_with_input:
        return node.children[0].width
    return sum(map(_count_included_inputs, node.children))


def _could_be_inputs_or_outputs(spec: ModelSpec, surplus: int) -> bool:
    if not spec.network or (spec.grids and abs(surplus) > spec.n_network_params):
        return False
    width = spec.network.n_neurons
    with_biases = spec.network.bias and surplus % (PADDING * (width + 1)) == 0
    return with_biases or surplus % (PADDING * width) == 0


def _vague_cause(spec: ModelSpec, surplus: int) -> str:
    if _could_be_inputs_or_outputs(spec, surplus):
        return "a network with another number of inputs or outputs"
    if spec.network and not spec.grids:
        return "a network of another shape, or one with a grid"
    if spec.grids:
        return "a grid with another per_level_scale, base_resolution, n_levels or number of inputs"
    return "a model with a grid or a network"
