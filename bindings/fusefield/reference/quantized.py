"""8-bit inference.

The first layer reads float16 features. Each hidden neuron's activation is stored as a code on a
scale of its own, which the next layer's weights take in before they are given a scale per row. So
is each feature that a skip connection brings. Biases stay in float32.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.reference.encoding import encode, encode_unrounded
from fusefield.reference.network import activate
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import SPARE_FACTORS, QuantizedLayer, level_sizes, quantized_layers

LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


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
    codes = partial(torch.zeros, dtype=torch.int8, device=device)  # PyTorch 2.1 fills no float8
    return Quantized(
        codes(n_weights).view(dtype),
        floats((n_rows + SPARE_FACTORS, 2)),
        codes(sum(sizes)).view(dtype),
        floats(len(sizes)),
        floats(n_rows + SPARE_FACTORS) if spec.network and spec.network.bias else None,
        floats(spec.encoding.width) if any(layer.skips for layer in layers) else None,
    )


def evaluate(spec: ModelSpec, x: Tensor, model: Quantized) -> Tensor:
    values = features = features_of(spec, x, model)
    for i, layer in enumerate(quantized_layers(spec)):
        if layer.skips:
            assert model.feature_factors is not None
            values = torch.cat((values, features * model.feature_factors), dim=1)
        values = nearest_codes(values, model.weights.dtype) if i else values
        values = model.factors[layer.rows, 1] * activations(layer, values, model)
    return values[:, : spec.n_outputs]


def mark_non_finite(outputs: Tensor, x: Tensor) -> Tensor:
    """Codes saturate, and int8 has no NaN. Zero times a NaN or an Inf is one."""
    return outputs.add_(x.sum(1, keepdim=True, dtype=torch.float32).mul_(0))


def activations(layer: QuantizedLayer, inputs: Tensor, model: Quantized) -> Tensor:
    weights = model.weights[layer.weights].view(layer.n_rows, layer.n_columns).float()
    sums = model.factors[layer.rows, 0] * (inputs @ weights.T)
    if model.biases is not None:
        sums += model.biases[layer.rows]
    return activate(layer.network, layer.activation, sums)


def features_of(spec: ModelSpec, x: Tensor, model: Quantized) -> Tensor:
    tables = model.tables.float()
    for level, scale in zip(tables.split(level_sizes(spec)), model.level_scales, strict=False):
        level *= scale
    return (encode if spec.network else encode_unrounded)(
        spec.encoding, x, tables, torch.float16, 0
    )


def nearest_codes(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of `dtype`, as float32."""
    values = values.clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype])
    return values.round() if dtype is torch.int8 else values.to(dtype).float()
