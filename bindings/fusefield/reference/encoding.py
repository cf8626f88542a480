"""Encodings without parameters, and the tree that joins them with grids."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce

import torch
from torch import Tensor

from fusefield.reference.attention import attend
from fusefield.reference.grid import Seed, encode_grid
from fusefield.reference.harmonics import spherical_harmonics
from fusefield.reference.rounding import round_to
from fusefield.specs.encoding import (
    Attention,
    Composite,
    Empty,
    EncodingSpec,
    Fourier,
    Frequency,
    Identity,
    Leaf,
    OneBlob,
    Padded,
    SphericalHarmonics,
    TriangleWave,
)
from fusefield.specs.grid import Grid
from fusefield.specs.model import param_sizes


def encode(
    spec: EncodingSpec, x: Tensor, params: Tensor, storage: torch.dtype, seed: Seed
) -> Tensor:
    """[batch, inputs] to [batch, width], in the dtype of `params`, rounded to `storage`."""
    return round_to(encode_unrounded(spec, x, params, storage, seed), storage)


def encode_unrounded(
    spec: EncodingSpec, x: Tensor, params: Tensor, storage: torch.dtype, seed: Seed
) -> Tensor:
    """Only the grids' tables and features, and an attention's operands, are rounded."""
    tables, latents = split_params(spec, params)

    def columns_of(node: EncodingSpec) -> Tensor:
        if not isinstance(node, Leaf):
            return combine(node, columns_of)
        if isinstance(node, Attention):
            own = next(latents)
            operands = queries_and_latents(node, columns_of(node.nested), own)
            q, k, v = (round_to(each, storage) for each in operands)
            return attend(q, k, v, node.head_size**-0.5, node.top_k).transpose(0, 1).flatten(1)
        inputs = x[
            :,
            slice(node.inputs[0], node.inputs[-1] + 1) if node.reads_a_range else list(node.inputs),
        ]
        if isinstance(node, Grid):
            return encode_grid(node, inputs, next(tables), storage, seed)
        return encode_fixed(node, inputs.to(params.dtype))

    return columns_of(spec)


def split_params(spec: EncodingSpec, params: Tensor) -> tuple[Iterator[Tensor], Iterator[Tensor]]:
    """Those of each grid and those of each attention, in the order of the leaves."""
    sizes = param_sizes(spec)
    parts = params.split(sizes) if sizes else ()
    n_grids = len([leaf for leaf in spec.leaves if isinstance(leaf, Grid)])
    return iter(parts[:n_grids]), iter(parts[n_grids:])


def combine(node: EncodingSpec, columns_of: Callable[[EncodingSpec], Tensor]) -> Tensor:
    """The columns of a node that is no leaf, from those of its children."""
    if isinstance(node, Padded):
        sides = (node.n_columns, 0) if node.leaf.pad_in_front else (0, node.n_columns)
        return torch.nn.functional.pad(columns_of(node.leaf), sides, value=node.leaf.pad_value)
    assert isinstance(node, Composite)
    parts = [columns_of(child) for child in node.children]
    if node.reduction == "Concatenation":
        return torch.cat(parts, dim=1)
    return reduce(operator.add if node.reduction == "Sum" else operator.mul, parts)


def parts_of(node: Attention, params: Tensor) -> list[Tensor]:
    """Views of its own parameters, in its `shapes`."""
    parts = params.split([math.prod(shape) for shape in node.shapes])
    return [part.view(shape) for part, shape in zip(parts, node.shapes, strict=True)]


def queries_and_latents(
    node: Attention, features: Tensor, params: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [heads, rows, head size]."""
    matrix, biases, keys, values = parts_of(node, params)
    queries = torch.nn.functional.linear(features, matrix, biases)
    return queries.unflatten(1, (node.n_heads, -1)).transpose(0, 1), keys, values


def encode_fixed(leaf: Leaf, x: Tensor) -> Tensor:
    match leaf:
        case Identity():
            return x * leaf.scale + leaf.offset
        case Frequency():
            return _waves(octaves(x, leaf.n_frequencies))
        case Fourier():
            # Not a matrix product, which TF32 may round.
            return _waves(2 * (x[:, None] * x.new_tensor(leaf.frequencies)).sum(-1))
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


def _waves(half_turns: Tensor) -> Tensor:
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
