"""Encodings without parameters, and the tree that joins them with grids."""

import math
import operator
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from fusefield.reference.grid import Seed, encode_grid
from fusefield.reference.harmonics import spherical_harmonics
from fusefield.reference.rounding import round_to
from fusefield.specs.encoding import (
    Composite,
    Empty,
    EncodingSpec,
    Frequency,
    Identity,
    Leaf,
    OneBlob,
    Padded,
    SphericalHarmonics,
    TriangleWave,
)
from fusefield.specs.grid import Grid


def encode(
    spec: EncodingSpec, x: Tensor, params: Tensor, storage: torch.dtype, seed: Seed
) -> Tensor:
    """[batch, inputs] to [batch, width], in the dtype of `params`, rounded to `storage`."""
    return round_to(encode_unrounded(spec, x, params, storage, seed), storage)


def encode_unrounded(
    spec: EncodingSpec, x: Tensor, params: Tensor, storage: torch.dtype, seed: Seed
) -> Tensor:
    """Only the grids' tables and features are rounded."""

    def columns_of(node: EncodingSpec) -> Tensor:
        if isinstance(node, Composite):
            parts = [columns_of(child) for child in node.children]
            if node.reduction == "Concatenation":
                return torch.cat(parts, dim=1)
            return reduce(operator.add if node.reduction == "Sum" else operator.mul, parts)
        if isinstance(node, Padded):
            sides = (node.n_columns, 0) if node.leaf.pad_in_front else (0, node.n_columns)
            return torch.nn.functional.pad(columns_of(node.leaf), sides, value=node.leaf.pad_value)
        assert isinstance(node, Leaf)
        inputs = x[
            :,
            slice(node.inputs[0], node.inputs[-1] + 1) if node.reads_a_range else list(node.inputs),
        ]
        if isinstance(node, Grid):
            return encode_grid(node, inputs, next(tables), storage, seed)
        return _encode_fixed(node, inputs.to(params.dtype))

    sizes = [leaf.n_params for leaf in spec.leaves if isinstance(leaf, Grid)]
    tables: Iterator[Tensor] = iter(params.split(sizes) if sizes else ())
    return columns_of(spec)


def _encode_fixed(leaf: Leaf, x: Tensor) -> Tensor:
    match leaf:
        case Identity():
            return x * leaf.scale + leaf.offset
        case Frequency():
            return _frequency(x, leaf.n_frequencies)
        case TriangleWave():
            return _triangle_wave(x, leaf.n_frequencies)
        case OneBlob():
            return _oneblob(x, leaf.n_bins, leaf.edge_period)
        case SphericalHarmonics():
            return spherical_harmonics(x, leaf.degree)
    assert isinstance(leaf, Empty)
    return x[:, :0]


def _octaves(x: Tensor, count: int) -> Tensor:
    return x[..., None] * x.new_tensor([2.0**k for k in range(count)])


def _frequency(x: Tensor, n_frequencies: int) -> Tensor:
    half_turns = _octaves(x, n_frequencies)
    # Whole turns come off exactly here; after the product with pi they would not.
    angles = math.pi * (half_turns - 2 * torch.round(half_turns.detach() / 2))
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1)


def _triangle_wave(x: Tensor, n_frequencies: int) -> Tensor:
    turns = _octaves(x, n_frequencies) / 2 + torch.arange(n_frequencies, device=x.device) / 4
    phase = turns - turns.detach().floor()
    return torch.where(phase < 0.5, 1 - 4 * phase, 4 * phase - 3).flatten(1)


def _oneblob(x: Tensor, n_bins: int, edge_period: int) -> Tensor:
    def cumulative(edges: Tensor) -> Tensor:
        offsets = edges.to(x.dtype) / n_bins - x[..., None]
        images = [(n_bins * (offsets + shift)).clamp(-1, 1) for shift in (-1, 0, 1)]
        return reduce(operator.add, (u * (15 + u * u * (3 * u * u - 10)) / 16 for u in images))

    bins = torch.arange(n_bins, device=x.device)
    if not edge_period:
        return (cumulative(bins + 1) - cumulative(bins)).flatten(1)
    upper_edges = bins - bins % edge_period + (bins + 1) % edge_period
    return (cumulative(upper_edges) - cumulative(bins) + (bins == n_bins - 1)).flatten(1)
