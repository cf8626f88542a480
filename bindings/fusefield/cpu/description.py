"""A model's spec as the native code takes it."""

from collections.abc import Iterator

from fusefield._native import CpuAxis, CpuBlock, CpuEncoding, CpuGrid, CpuLayer, CpuLevel, CpuModel
from fusefield.reference.grid import strides_of
from fusefield.specs.encoding import (
    Composite,
    Empty,
    EncodingSpec,
    Fourier,
    Frequency,
    Identity,
    OneBlob,
    Padded,
    SphericalHarmonics,
    TriangleWave,
)
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import NetworkSpec

_REDUCTIONS = {
    "Concatenation": CpuEncoding.concatenation,
    "Sum": CpuEncoding.sum,
    "Product": CpuEncoding.product,
}


def describe(spec: ModelSpec) -> CpuModel:
    return CpuModel(
        spec.n_inputs,
        spec.n_outputs,
        spec.n_grid_features,
        _node(spec.encoding),
        [_grid(grid, spec.n_network_params) for grid in spec.grids],
        list(_layers(spec.network)) if spec.network else [],
        spec.n_network_params,
    )


def _node(node: EncodingSpec) -> CpuEncoding:
    match node:
        case Composite():
            return _REDUCTIONS[node.reduction]([_node(child) for child in node.children])
        case Padded(leaf=leaf):
            parts = [_node(leaf), CpuEncoding.constant(node.n_columns, leaf.pad_value)]
            return CpuEncoding.concatenation(parts[::-1] if leaf.pad_in_front else parts)
        case Grid():
            return CpuEncoding.grid_features(node.levels[0].first_feature, node.width)
        case Identity():
            return CpuEncoding.identity(node.inputs, node.scale, node.offset)
        case Frequency():
            return CpuEncoding.frequency(node.inputs, node.n_frequencies)
        case Fourier():
            return CpuEncoding.fourier(node.inputs, node.frequencies)
        case TriangleWave():
            return CpuEncoding.triangle_wave(node.inputs, node.n_frequencies)
        case OneBlob():
            return CpuEncoding.one_blob(node.inputs, node.n_bins, node.edge_period)
        case SphericalHarmonics():
            return CpuEncoding.spherical_harmonics(node.inputs, node.degree)
    assert isinstance(node, Empty)
    return CpuEncoding.constant(0, 0.0)


def _grid(grid: Grid, first_table_param: int) -> CpuGrid:
    maps = grid.to_unit_cube or [(0.0, 1.0)] * len(grid.inputs)
    levels = [
        CpuLevel(
            grid.scales_of(level),
            strides_of(grid, level),
            level.n_entries,
            level.hashed,
            first_table_param + level.first_param,
            level.first_feature,
            level.fade * level.is_active,
        )
        for level in grid.levels
    ]
    return CpuGrid(
        [CpuAxis(index, *to_unit) for index, to_unit in zip(grid.inputs, maps, strict=True)],
        levels,
        grid.n_features_per_level,
        grid.interpolation,
        grid.hash,
        grid.align_corners,
        grid.fixed_point_pos,
        grid.stochastic_interpolation,
    )


def _layers(network: NetworkSpec) -> Iterator[CpuLayer]:
    first_weight, first_bias = 0, network.n_weights
    for i, (rows, columns) in enumerate(network.matrices):
        n_own = columns - network.n_inputs * (i in network.skip_connections)
        blocks = [CpuBlock(first_weight, n_own, i == 0)]
        if n_own < columns:
            blocks.append(CpuBlock(first_weight + n_own, network.n_inputs, True))
        is_last = i == network.n_hidden_layers
        activation = network.output_activation if is_last else network.activation
        yield CpuLayer(
            network.n_outputs if is_last else rows,
            columns,
            blocks,
            first_bias if network.bias else -1,
            activation,
            network.gain_of(activation) or 1.0,
        )
        first_weight += rows * columns
        first_bias += rows
