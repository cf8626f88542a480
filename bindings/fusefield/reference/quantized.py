"""8-bit inference, and the choice of its codes and scales.

The first layer reads float16 features. Each hidden neuron's activation is stored as a code on a
scale of its own, which the next layer's weights take in before they are given a scale per row. So
is each feature that a skip connection brings. Biases stay in float32.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusefield.reference.encoding import encode
from fusefield.reference.network import activate, split_layers
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import SPARE_FACTORS, QuantizedLayer, level_sizes, quantized_layers

LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_DAMPING = 1e-3  # keeps the inputs' covariance invertible


class Quantized(NamedTuple):
    weights: Tensor
    factors: Tensor
    tables: Tensor
    level_scales: Tensor
    biases: Tensor | None = None
    feature_factors: Tensor | None = None  # from features to the codes of skip connections


def allocate(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Quantized:
    layers, sizes = quantized_layers(spec), level_sizes(spec)
    n_weights = sum(layer.n_rows * layer.n_columns for layer in layers)
    n_rows = sum(layer.n_rows for layer in layers)
    floats = partial(torch.zeros, dtype=torch.float32, device=device)
    return Quantized(
        torch.zeros(n_weights, dtype=dtype, device=device),
        floats((n_rows + SPARE_FACTORS, 2)),
        torch.zeros(sum(sizes), dtype=dtype, device=device),
        floats(len(sizes)),
        floats(n_rows + SPARE_FACTORS) if spec.network and spec.network.bias else None,
        floats(spec.encoding.width) if any(layer.skips for layer in layers) else None,
    )


def evaluate(spec: ModelSpec, x: Tensor, model: Quantized) -> Tensor:
    values = features = _features(spec, x, model)
    for i, layer in enumerate(quantized_layers(spec)):
        if layer.skips:
            assert model.feature_factors is not None
            values = torch.cat((values, features * model.feature_factors), dim=1)
        values = _codes(values, model.weights.dtype) if i else values
        values = model.factors[layer.rows, 1] * _activations(layer, values, model)
    return values[:, : spec.n_outputs]


def calibrate(spec: ModelSpec, params: Tensor, x: Tensor, model: Quantized) -> None:
    """Fills the zeros of `model` from float32 `params`, with ranges that cover what `x` brings."""
    dtype, sizes = model.weights.dtype, level_sizes(spec)
    of_network, *tables = params.split([spec.n_network_params, *sizes])
    levels = [level for grid in spec.grids for level in grid.levels]
    for i, (table, codes) in enumerate(zip(tables, model.tables.split(sizes), strict=False)):
        if levels[i].is_active:
            model.level_scales[i] = _scale(table, dtype)
            codes.copy_(_codes(table / model.level_scales[i], dtype))
    if not spec.network:
        return

    layers = quantized_layers(spec)
    values = features = _features(spec, x, model)
    units = values.new_ones(values.shape[1])  # what a 1 in each column of `values` stands for
    feature_units = _scale(features.T, dtype)
    if model.feature_factors is not None:
        model.feature_factors.copy_(1 / feature_units)
    for layer, (matrix, bias) in zip(layers, split_layers(spec.network, of_network), strict=True):
        if layer.skips:
            values = torch.cat((values, _codes(features / feature_units, dtype)), dim=1)
            units = torch.cat((units, feature_units))
        weights = _padded(matrix, layer) * units
        model.factors[layer.rows, 0] = of_sums = _scale(weights, dtype)
        codes = _round_with_feedback(weights / of_sums[:, None], values, dtype)
        model.weights[layer.weights] = codes.flatten().to(dtype)
        if bias is not None and model.biases is not None:
            model.biases[layer.rows][: len(bias)] = bias
        values = _activations(layer, values, model)
        units = torch.ones_like(of_sums) if layer is layers[-1] else _scale(values.T, dtype)
        values = _codes(values / units, dtype)
        model.factors[layer.rows, 1] = 1 / units


def _activations(layer: QuantizedLayer, inputs: Tensor, model: Quantized) -> Tensor:
    weights = model.weights[layer.weights].view(layer.n_rows, layer.n_columns).float()
    sums = model.factors[layer.rows, 0] * (inputs @ weights.T)
    if model.biases is not None:
        sums += model.biases[layer.rows]
    return activate(layer.network, layer.activation, sums)


def _padded(matrix: Tensor, layer: QuantizedLayer) -> Tensor:
    n_features = layer.network.n_inputs
    if layer.first_row == 0:
        matrix = matrix.unflatten(1, (-1, n_features)).sum(1)
    n_own = matrix.shape[1] - n_features * layer.skips
    gap = matrix.new_zeros((len(matrix), layer.n_columns - matrix.shape[1]))
    matrix = torch.cat((matrix[:, :n_own], gap, matrix[:, n_own:]), dim=1)
    return functional.pad(matrix, (0, 0, 0, layer.n_rows - len(matrix)))


def _features(spec: ModelSpec, x: Tensor, model: Quantized) -> Tensor:
    tables = model.tables.float()
    for level, scale in zip(tables.split(level_sizes(spec)), model.level_scales, strict=False):
        level *= scale
    return encode(spec.encoding, x, tables, torch.float16, 0)


def _codes(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of `dtype`, as float32."""
    values = values.clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype])
    return values.round() if dtype is torch.int8 else values.to(dtype).float()


def _scale(values: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row, the unit at which its largest magnitude is the largest code.

    A row of zeros, such as a neuron that never fired, borrows the smallest unit of the others.
    """
    units = values.abs().amax(-1) / LARGEST_CODE[dtype]
    is_usable = units > torch.finfo(torch.float32).tiny
    return units.where(is_usable, units.where(is_usable, 1.0).min())


def _round_with_feedback(weights: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds column by column. Those still to come make up for the error on `inputs`."""
    covariance = inputs.double().T @ inputs.double()
    covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean() + 1e-30)
    feedback = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True)
    feedback = (feedback / feedback.diagonal()[:, None]).float()
    columns = weights.T.clone(memory_format=torch.contiguous_format)
    for j, column in enumerate(columns):
        codes = _codes(column, dtype)
        columns[j + 1 :].addr_(feedback[j, j + 1 :], column - codes, alpha=-1)
        column.copy_(codes)
    return columns.T
