"""The choice of an 8-bit model's codes and scales.

Layer by layer, the weights are first adjusted to make up for what rounding has done to their
inputs, and then rounded so that their sums change least on the calibration inputs.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fusefield.reference.encoding import encode
from fusefield.reference.network import activate, split_layers
from fusefield.reference.quantized import (
    LARGEST_CODE,
    Quantized,
    activations,
    features_of,
    nearest_codes,
)
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import QuantizedLayer, level_sizes, quantized_layers

_DAMPING = 1e-3  # keeps the inputs' covariance invertible
_NEGLIGIBLE_UNIT = 2.0**-60
# A row of few weights is far more exact at some scales than at others, and a SIREN's phases need
# that. The first layer tries this many scales, divided by its number of columns.
_SCALE_TRIALS = 1024


def calibrate(spec: ModelSpec, params: Tensor, x: Tensor, model: Quantized) -> None:
    """Fills the zeros of `model` from float32 `params`, with ranges that cover what `x` brings."""
    of_network, tables = params.tensor_split([spec.n_network_params])
    _fill_tables(spec, tables, model)
    if not spec.network:
        return

    layers, dtype = quantized_layers(spec), model.weights.dtype
    values = features = features_of(spec.with_active_levels(spec.n_levels), x, model)  # faded
    if not features.isfinite().all():
        raise ValueError("calibration_inputs must encode to float16's range: scale them to [0, 1]")
    exact = exact_features = encode(spec.encoding, x, tables, torch.float32, 0)
    units = values.new_ones(values.shape[1])  # what a 1 in each column of `values` stands for
    feature_units = _scale(features.T, dtype)
    if model.feature_factors is not None:
        model.feature_factors.copy_(1 / feature_units)
    for layer, (matrix, bias) in zip(layers, split_layers(spec.network, of_network), strict=True):
        if layer.skips:
            values = torch.cat((values, nearest_codes(features / feature_units, dtype)), dim=1)
            exact = torch.cat((exact, exact_features), dim=1)
            units = torch.cat((units, feature_units))
        matrix = _padded(matrix, layer)
        sums = exact @ matrix.T
        missing = _fill_weights(layer, matrix * units, values, sums, model)
        if bias is not None and model.biases is not None:
            bias = functional.pad(bias, (0, layer.n_rows - len(bias)))
            model.biases[layer.rows] = bias + missing
            sums += bias
        exact = activate(layer.network, layer.activation, sums)
        values = activations(layer, values, model)
        units = values.new_ones(layer.n_rows) if layer is layers[-1] else _scale(values.T, dtype)
        values = nearest_codes(values / units, dtype)
        model.factors[layer.rows, 1] = 1 / units


def _fill_tables(spec: ModelSpec, tables: Tensor, model: Quantized) -> None:
    dtype, sizes = model.tables.dtype, level_sizes(spec)
    levels = [level for grid in spec.grids for level in grid.levels]
    pairs = zip(levels, tables.split(sizes), model.tables.split(sizes), strict=False)
    for i, (level, table, codes) in enumerate(pairs):
        if level.is_active:
            table = table * level.fade
            model.level_scales[i] = _scale(table, dtype)
            codes.copy_(nearest_codes(table / model.level_scales[i], dtype))


def _fill_weights(
    layer: QuantizedLayer, weights: Tensor, inputs: Tensor, sums: Tensor, model: Quantized
) -> Tensor:
    """Aims at `sums`, which `weights` would make of exact inputs. Returns their mean shortfall."""
    dtype, wide = model.weights.dtype, inputs.double()
    covariance = wide.T @ wide
    covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean() + 1e-30)
    inverse = torch.linalg.inv(covariance)
    weights = weights + ((sums - inputs @ weights.T).double().T @ wide @ inverse).float()

    n_trials = 1 if layer.first_row else max(_SCALE_TRIALS // layer.n_columns, 1)
    stretches = torch.exp2(torch.arange(n_trials, device=weights.device) / n_trials)
    scales = (stretches[:, None] * _scale(weights, dtype))[..., None]  # [trial, row, 1]
    codes = _round_with_feedback((weights / scales).flatten(0, 1), inverse, dtype)
    codes = codes.unflatten(0, (n_trials, -1))
    errors = (codes * scales - weights).double()
    spread = wide - wide.mean(0) * layer.network.bias  # biases take up the mean
    best = (errors @ (spread.T @ spread) * errors).sum(2).argmin(0)
    rows = torch.arange(layer.n_rows, device=weights.device)
    codes, scales = codes[best, rows], scales[best, rows]
    model.weights[layer.weights] = codes.flatten().to(dtype)
    model.factors[layer.rows, 0] = scales[:, 0]
    return sums.mean(0) - torch.mv(codes * scales, inputs.mean(0))


def _padded(matrix: Tensor, layer: QuantizedLayer) -> Tensor:
    n_features = layer.network.n_inputs
    if layer.first_row == 0:
        matrix = matrix.unflatten(1, (-1, n_features)).sum(1)
    n_own = matrix.shape[1] - n_features * layer.skips
    gap = matrix.new_zeros((len(matrix), layer.n_columns - matrix.shape[1]))
    matrix = torch.cat((matrix[:, :n_own], gap, matrix[:, n_own:]), dim=1)
    return functional.pad(matrix, (0, 0, 0, layer.n_rows - len(matrix)))


def _scale(values: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row, the unit at which its largest magnitude is the largest code.

    A row of zeros, such as a neuron that never fired, borrows the smallest unit of the others. If
    all are zeros, their weights must not crowd out those of a skip connection's other side.
    """
    units = values.abs().amax(-1) / LARGEST_CODE[dtype]
    is_usable = units > torch.finfo(torch.float32).tiny
    smallest = units.where(is_usable, math.inf).min().nan_to_num(posinf=_NEGLIGIBLE_UNIT)
    return units.where(is_usable, smallest)


def _round_with_feedback(weights: Tensor, inverse_covariance: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds column by column. Those still to come make up for the error on the inputs."""
    feedback = torch.linalg.cholesky(inverse_covariance, upper=True)
    feedback = (feedback / feedback.diagonal()[:, None]).float()
    columns = weights.T.clone(memory_format=torch.contiguous_format)
    for j, column in enumerate(columns):
        codes = nearest_codes(column, dtype)
        columns[j + 1 :].addr_(feedback[j, j + 1 :], column - codes, alpha=-1)
        column.copy_(codes)
    return columns.T
