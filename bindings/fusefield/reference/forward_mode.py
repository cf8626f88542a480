"""A whole module with its Jacobian and its Laplacian, in one pass of plain operations."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fusefield.reference import encoding, grid
from fusefield.reference.attention import is_beaten
from fusefield.reference.harmonics import harmonic_columns
from fusefield.reference.jets import Jet
from fusefield.reference.network import activate, split_layers
from fusefield.reference.rounding import round_to
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.encoding import (
    Attention,
    Composite,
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
from fusefield.specs.grid import BASES, Grid, Level
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import NetworkSpec


def evaluate_with_derivatives(
    spec: ModelSpec, x: Tensor, params: Tensor, storage: torch.dtype, summed: tuple[int, ...]
) -> Tensor:
    """Jets as `JetPasses` has them. Values are rounded as in `evaluate`, and derivatives not."""
    matrices, others = params.split([spec.n_network_params, spec.n_params - spec.n_network_params])
    inputs = Jet.of_inputs(x.to(params.dtype), summed)
    outputs = _encode(
        spec.encoding, x, inputs, encoding.split_params(spec.encoding, others), storage
    )
    if spec.network:
        outputs = _run_network(spec.network, _rounded(outputs, storage), matrices, storage)
    jets = torch.cat((outputs.value[None], outputs.slopes, outputs.laplacian))
    return torch.add(jets, inputs.value[:, :0].sum() + matrices[:0].sum())  # as in `evaluate`


def _encode(
    node: EncodingSpec,
    x: Tensor,
    inputs: Jet,
    params: tuple[Iterator[Tensor], Iterator[Tensor]],
    storage: torch.dtype,
) -> Jet:
    tables, latents = params
    if isinstance(node, Composite):
        total, *others = [_encode(child, x, inputs, params, storage) for child in node.children]
        if node.reduction == "Concatenation":
            return total.joined(*others)
        for other in others:
            total = total + other if node.reduction == "Sum" else total * other
        return total
    if isinstance(node, Padded):
        leaf = _encode(node.leaf, x, inputs, params, storage)
        padding = _zeros(inputs, node.n_columns) + node.leaf.pad_value
        return padding.joined(leaf) if node.leaf.pad_in_front else leaf.joined(padding)
    assert isinstance(node, Leaf)
    if isinstance(node, Grid):
        return _encode_grid(node, x, inputs, next(tables), storage)
    if isinstance(node, Attention):
        own_params = next(latents)
        return _attend(node, _encode(node.nested, x, inputs, params, storage), own_params, storage)
    if not node.width:
        return _zeros(inputs, 0)
    columns = [_column(inputs, i) for i in node.inputs]
    own = columns[0].joined(*columns[1:])
    if isinstance(node, Identity):
        return own * node.scale + node.offset
    if isinstance(node, SphericalHarmonics):
        axes = [each * 2 + -1 for each in columns]
        first, *others = harmonic_columns(axes, _zeros(inputs, 1), node.degree)
        return first.joined(*others)
    value = encoding.encode_fixed(node, own.value)
    if isinstance(node, Fourier):
        rates = 2 * math.pi * value.new_tensor(node.frequencies).repeat_interleave(2, 0)
        angles = own.map(lambda part: (part[..., None, :] * rates).sum(-1))
        return angles.through(value, _turned(value), -value)
    repeated = own.map(lambda part: part.repeat_interleave(node.width // len(node.inputs), -1))
    return repeated.through(value, *_derivatives_of(node, own.value, value))


def _attend(node: Attention, features: Jet, params: Tensor, storage: torch.dtype) -> Jet:
    matrix, biases, *latents = encoding.parts_of(node, params)
    keys, values = (round_to(each, storage) for each in latents)
    queries = _product(features, matrix)
    queries = _rounded(queries.with_value(queries.value + biases), storage)
    heads = queries.map(lambda part: part.unflatten(-1, (node.n_heads, -1)).transpose(-2, -3))
    scores = heads.map(lambda part: part @ keys.mT) * node.head_size**-0.5
    known = scores.value.detach()
    powers = (scores.value - known.amax(-1, keepdim=True)).exp()
    powers = powers.masked_fill(is_beaten(known, node.top_k), 0) if node.top_k else powers
    weights = scores.through(powers, powers, powers)
    total = weights.map(lambda part: part.sum(-1, keepdim=True))
    inverse = 1 / total.value
    inverses = total.through(inverse, -inverse.square(), 2 * inverse**3)
    results: Jet = weights.map(lambda part: part @ values) * inverses
    return results.map(lambda part: part.transpose(-2, -3).flatten(-2))


def _column(jet: Jet, i: int) -> Jet:
    return jet.map(lambda part: part[..., i : i + 1])


def _zeros(like: Jet, width: int) -> Jet:
    return like.map(lambda part: part.new_zeros(*part.shape[:-1], width))


def _rounded(jet: Jet, storage: torch.dtype) -> Jet:
    return jet.with_value(round_to(jet.value, storage))


def _turned(waves: Tensor) -> Tensor:
    """The derivatives of pairs of a sine and a cosine, by their angle."""
    return torch.stack((waves[:, 1::2], -waves[:, 0::2]), -1).flatten(1)


def _derivatives_of(leaf: Leaf, x: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
    """Of each column by the one input that it reads."""
    if isinstance(leaf, Frequency):
        octaves = encoding.octaves(torch.ones_like(x), leaf.n_frequencies).flatten(1)
        rates = math.pi * octaves.repeat_interleave(2, -1)
        return rates * _turned(value), -value * rates.square()
    if isinstance(leaf, TriangleWave):
        rates = 2 * encoding.octaves(torch.ones_like(x), leaf.n_frequencies)
        is_falling = encoding.triangle_phases(x, leaf.n_frequencies) < 0.5
        return torch.where(is_falling, -rates, rates).flatten(1), None
    assert isinstance(leaf, OneBlob)
    n = leaf.n_bins
    upper, lower = [torch.stack(images) for images in encoding.blob_offsets(x, leaf)]
    slopes = (1 - lower.square()).square() - (1 - upper.square()).square()
    curvatures = lower * (1 - lower.square()) - upper * (1 - upper.square())
    return (15 / 16 * n * slopes).sum(0).flatten(1), (15 / 4 * n * n * curvatures).sum(0).flatten(1)


def _encode_grid(spec: Grid, x: Tensor, inputs: Jet, params: Tensor, storage: torch.dtype) -> Jet:
    axes = grid.unit_axes(spec, torch.stack([x[:, i] for i in spec.inputs], 1))
    levels = []
    for number, (level, table) in enumerate(
        zip(spec.levels, grid.tables_of(spec, params), strict=True)
    ):
        if level.is_active:
            features = _encode_level(spec, level, axes, table, storage, inputs)
            levels.append(features.map(partial(grid.faded, spec, number)))
        else:
            levels.append(_zeros(inputs, table.shape[1]))
    return _rounded(levels[0].joined(*levels[1:]), storage)


def _encode_level(
    spec: Grid, level: Level, axes: Tensor, table: Tensor, storage: torch.dtype, inputs: Jet
) -> Jet:
    """Blends the vertices along one axis after the other."""
    cells, fractions = grid.locate(spec, level, axes)
    basis, fractions = BASES[spec.interpolation], fractions.to(table.dtype)
    value = grid.look_up(spec, level, table, grid.vertices_around(cells, len(basis)), storage)
    weights = [grid.basis_at(basis, fractions, order)[..., None] for order in range(3)]
    slopes: dict[int, Tensor] = {}
    bends: list[Tensor] = []

    def blend(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).sum(-3)

    for axis, number in enumerate(spec.inputs):
        factor = spec.to_unit_cube[axis][1] if spec.to_unit_cube else 1
        rate = spec.scales_of(level)[axis] * factor
        flat, rising, bending = (each[:, axis] for each in weights)
        if spec.align_corners:
            is_inside = (axes[axis] == axes[axis].clamp(0, 1))[:, None]
            rising, bending = rising * is_inside, bending * is_inside
        slopes = {key: blend(each, flat) for key, each in slopes.items()}
        slopes[number], bends = blend(value, rate * rising), [blend(each, flat) for each in bends]
        if number in inputs.summed:
            bends = [sum(bends, blend(value, rate * rate * bending))]
        value = blend(value, flat)
    zeros = torch.zeros_like(value)
    rows = torch.stack([slopes.get(i, zeros) for i in range(len(inputs.slopes))])
    return Jet(value, rows, (bends or [zeros])[0][None][: len(inputs.laplacian)], inputs.summed)


def _run_network(spec: NetworkSpec, encoded: Jet, params: Tensor, storage: torch.dtype) -> Jet:
    x = encoded
    for i, (matrix, bias) in enumerate(split_layers(spec, params)):
        is_last = i == spec.n_hidden_layers
        name, n_rows = (
            (spec.output_activation, spec.n_outputs) if is_last else (spec.activation, None)
        )
        x = x.joined(encoded) if i in spec.skip_connections else x
        sums = _product(x, round_to(matrix[:n_rows], storage))
        before = sums.value if bias is None else sums.value + bias[:n_rows]
        after = activate(spec, name, before)
        derivatives = ACTIVATIONS[name].derivatives(before, after, spec.gain_of(name))
        x = sums.through(after if is_last else round_to(after, storage), *derivatives)
    return x


def _product(jet: Jet, matrix: Tensor) -> Jet:
    return jet.map(lambda part: part @ matrix.T)
