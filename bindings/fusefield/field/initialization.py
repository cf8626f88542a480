"""Seeded initial parameters.

With only tiny-cuda-nn's keys they equal its own bit for bit, but for a Product of grids.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fusefield._native import draw_uniform
from fusefield.config.section import to_float32
from fusefield.field.sphere_initialization import reshape_into_sphere
from fusefield.reference.encoding import parts_of
from fusefield.reference.network import split_layers
from fusefield.specs.columns import constants_of
from fusefield.specs.encoding import Attention, Composite, EncodingSpec
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import NetworkSpec

GRID_AMPLITUDE = to_float32(1e-4)
KEY_AMPLITUDE, VALUE_AMPLITUDE = 2.0, 0.3


def initial_params(spec: ModelSpec, seed: int) -> Tensor:
    """A float32 vector on the CPU. One stream of draws serves all of it, in storage order."""
    params = torch.empty(spec.n_params, dtype=torch.float32, device="cpu")
    if spec.network:
        _fill_network(params[: spec.n_network_params], spec.network, spec.encoding, seed)
    for grid, centre, amplitude in _grid_ranges(spec.encoding, GRID_AMPLITUDE, False):
        start = spec.n_network_params + grid.levels[0].first_param
        table = params[start : start + grid.n_params]
        _fill_grid(table, seed, start, amplitude)
        if centre:
            table.add_(centre)
    start = spec.n_params - sum(each.n_params for each in spec.attentions)
    for attention in spec.attentions:
        _fill_attention(params[start : start + attention.n_params], attention, seed, start)
        start += attention.n_params
    if spec.network and spec.network.init == "sphere":
        reshape_into_sphere(params, spec, seed)
    return params


def _draw(into: Tensor, seed: int, first: int, stride: int) -> None:
    draw_uniform(into.data_ptr(), len(into), seed % 2**64, first, stride)


def _fill_network(params: Tensor, network: NetworkSpec, encoding: EncodingSpec, seed: int) -> None:
    _draw(params, seed, 0, 1)
    for i, (matrix, biases) in enumerate(split_layers(network, params)):
        is_hidden = i < network.n_hidden_layers
        feeds_sine = (network.activation if is_hidden else network.output_activation) == "Sine"
        if network.sine_frequency and (feeds_sine or network.activation == "Sine"):
            amplitude, bias_amplitude = _siren_amplitudes(network, encoding, i)
        else:
            amplitude, bias_amplitude = _tcnn_amplitude(network, i), 0.0
        _centre(matrix, amplitude)
        if biases is not None:
            _centre(biases, bias_amplitude * feeds_sine)


def _fill_attention(params: Tensor, attention: Attention, seed: int, first_draw: int) -> None:
    _draw(params, seed, first_draw, 1)
    amplitudes = math.sqrt(6 / attention.nested.width), 0.0, KEY_AMPLITUDE, VALUE_AMPLITUDE
    for part, amplitude in zip(parts_of(attention, params), amplitudes, strict=True):
        _centre(part, amplitude)


def _centre(draws: Tensor, amplitude: float) -> None:
    draws.mul_(2).mul_(amplitude).sub_(amplitude)


def _tcnn_amplitude(network: NetworkSpec, layer: int) -> float:
    rows, columns = network.matrices[layer]
    columns = max(columns, 1)
    if network.activation == "Sine" and layer == 0:
        return to_float32(30 / columns)
    fan = columns if network.activation == "Sine" else rows + columns
    return to_float32(math.sqrt(to_float32(6 / fan)))


def _siren_amplitudes(
    network: NetworkSpec, encoding: EncodingSpec, layer: int
) -> tuple[float, float]:
    """Of weights and of biases. Padding is no input: counting it would lower every frequency."""
    assert network.sine_frequency
    n_encodings = (layer == 0) + (layer in network.skip_connections)
    n_padding = n_encodings * len(constants_of(encoding)) if n_encodings else 0
    fan = max(network.matrices[layer][1] - n_padding, 1)
    return math.sqrt(6 / fan) / network.sine_frequency if layer else 1 / fan, 1 / math.sqrt(fan)


def _grid_ranges(
    node: EncodingSpec, size: float, is_factor: bool
) -> Iterator[tuple[Grid, float, float]]:
    """Each grid with the centre and amplitude of its values, so that `node` is about `size`.

    Grids that multiply each other share that size, or their product would round to zero. Their
    values are mostly positive: random signs pull against each other, and equal values are a saddle.
    """
    if not isinstance(node, Composite):
        leaf = node.leaves[0]
        if isinstance(leaf, Attention):
            yield from _grid_ranges(leaf.nested, GRID_AMPLITUDE, False)
        elif isinstance(leaf, Grid):
            yield (leaf, size, 1.5 * size) if is_factor else (leaf, 0.0, size)
        return
    parts = [each for each in node.children if any(isinstance(lf, Grid) for lf in each.leaves)]
    for part in parts:
        if node.reduction == "Product":
            yield from _grid_ranges(part, size ** (1 / len(parts)), is_factor or len(parts) > 1)
        else:
            adds_up = node.reduction == "Sum" and is_factor
            yield from _grid_ranges(part, size / len(parts) if adds_up else size, is_factor)


def _fill_grid(params: Tensor, seed: int, first_draw: int, amplitude: float) -> None:
    """Consecutive draws go to the four quarters of the table in turn."""
    quarter = 128 * -(-len(params) // 512)
    for i, part in enumerate(params.split(quarter)):
        _draw(part, seed, first_draw + i, 4)
    params.sub_(0.5).mul_(2 * amplitude)  # the difference is exact, so this rounds once
