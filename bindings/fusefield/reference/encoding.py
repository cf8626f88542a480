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
        return encode_fixed(node, inputs.to(params.dtype))

    sizes = [leaf.n_params for leaf in spec.leaves if isinstance(leaf, Grid)]
    tables: Iterator[Tensor] = iter(params.split(sizes) if sizes else ())
    return columns_of(spec)


def encode_fixed(leaf: Leaf, x: Tensor) -> Tensor:
    match leaf:
        case Identity():
            return x * leaf.scale + leaf.offset
        case Frequency():
            return _frequency(x, leaf.n_frequencies)
        case TriangleWave():
            return _triangle_wave(x, leaf.n_frequencies)
        case OneBlob():
            return _oneblob(x, leaf)
        case SphericalHarmonics():
            return spherical_harmonics(x, leaf.degree)
    assert isinstance(leaf, Empty)
    return x[:, :0]


def octaves(x: Tensor, count: int) -> Tensor:
    return x[..., None] * x.new_tensor([2.0**k for k in range(count)])


def _frequency(x: Tensor, n_frequencies: int) -> Tensor:
    half_turns = octaves(x, n_frequencies)
    # Whole turns come off exactly here; after the product with pi they would not.
    angles = math.pi * (half_turns - 2 * torch.round(half_turns.detach() / 2))
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1)


def triangle_phases(x: Tensor, n_frequencies: int) -> Tensor:
    turns = octaves(x, n_frequencies) / 2 + torch.arange(n_frequencies, device=x.device) / 4
    return turns - turns.detach().floor()


def _triangle_wave(x: Tensor, n_frequencies: int) -> Tensor:
    phase = triangle_phases(x, n_frequencies)
    return torch.where(phase < 0.5, 1 - 4 * phase, 4 * phase - 3).flatten(1)


def blob_offsets(x: Tensor, blob: OneBlob) -> list[list[Tensor]]:
    """Of each bin's upper and lower edge from the three images of x: in bins, and at most one."""
    n_bins, period = blob.n_bins, blob.edge_period
    bins = torch.arange(n_bins, device=x.device)
    upper_edges = bins - bins % period + (bins + 1) % period if period else bins + 1
    offsets = [edges.to(x.dtype) / n_bins - x[..., None] for edges in (upper_edges, bins)]
    return [[(n_bins * (each + shift)).clamp(-1, 1) for shift in (-1, 0, 1)] for each in offsets]


def _oneblob(x: Tensor, blob: OneBlob) -> Tensor:
    upper, lower = (
        reduce(operator.add, [u * (15 + u * u * (3 * u * u - 10)) / 16 for u in images])
        for images in blob_offsets(x, blob)
    )
    is_last = torch.arange(blob.n_bins, device=x.device) == blob.n_bins - 1
    return (upper - lower + is_last if blob.edge_period else upper - lower).flatten(1)
