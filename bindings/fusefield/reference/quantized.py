"""8-bit inference, and the choice of its codes and scales.

The first layer reads float16 features. Each hidden neuron's activation is stored as a code on a
scale of its own, which the next layer's weights take in before they are given a scale per row.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusefield.reference.encoding import encode
from fusefield.reference.network import activate
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import SPARE_FACTORS, level_sizes, quantized_layers

LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_DAMPING = 1e-3  # keeps the inputs' covariance invertible


class Quantized(NamedTuple):
    weights: Tensor
    factors: Tensor
    tables: Tensor
    level_scales: Tensor


def allocate(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Quantized:
    layers, sizes = quantized_layers(spec), level_sizes(spec)
    n_weights = sum(layer.n_rows * layer.n_columns for layer in layers)
    n_rows = sum(layer.n_rows for layer in layers)
    return Quantized(
        torch.zeros(n_weights, dtype=dtype, device=device),
        torch.zeros((n_rows + SPARE_FACTORS, 2), dtype=torch.float32, device=device),
        torch.zeros(sum(sizes), dtype=dtype, device=device),
        torch.zeros(len(sizes), dtype=torch.float32, device=device),
    )


def evaluate(spec: ModelSpec, x: Tensor, model: Quantized) -> Tensor:
    values = _features(spec, x, model)
    for i, layer in enumerate(quantized_layers(spec)):
        values = _codes(values, model.weights.dtype) if i else values
        weights = model.weights[layer.weights].view(layer.n_rows, layer.n_columns).float()
        of_sums, of_activations = model.factors[layer.rows].T
        values = of_activations * activate(
            layer.network, layer.activation, of_sums * (values @ weights.T)
        )
    return values[:, : spec.n_outputs]


def calibrate(spec: ModelSpec, params: Tensor, x: Tensor, model: Quantized) -> None:
    """Fills `model` from float32 `params`, with ranges that cover what `x` brings about."""
    dtype, sizes = model.weights.dtype, level_sizes(spec)
    parts = params.split([rows * columns for rows, columns in spec.matrices] + sizes)
    matrices, levels = parts[: len(spec.matrices)], parts[len(spec.matrices) :]
    for i, (level, codes) in enumerate(zip(levels, model.tables.split(sizes), strict=False)):
        model.level_scales[i] = _scale(level, dtype)
        codes.copy_(_codes(level / model.level_scales[i], dtype))

    layers = quantized_layers(spec)
    values = _features(spec, x, model)
    units = values.new_ones(values.shape[1])  # what a 1 in each column of `values` stands for
    for layer, flat, shape in zip(layers, matrices, spec.matrices, strict=True):
        padding = 0, layer.n_columns - shape[1], 0, layer.n_rows - shape[0]
        weights = functional.pad(flat.view(shape), padding) * units
        of_sums = _scale(weights, dtype)
        codes = _round_with_feedback(weights / of_sums[:, None], values, dtype)
        values = activate(layer.network, layer.activation, of_sums * (values @ codes.T))
        units = torch.ones_like(of_sums) if layer is layers[-1] else _scale(values.T, dtype)
        values = _codes(values / units, dtype)
        model.weights[layer.weights] = codes.flatten().to(dtype)
        model.factors[layer.rows] = torch.stack([of_sums, 1 / units], dim=1)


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
