"""An encoding's tree as a C++ type, and the launches of src/kernels/encode*.cu."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fusefield.cuda.launch import (
    CUDA_TYPES,
    Argument,
    Launch,
    Struct,
    ceil_div,
    float_bits,
    template,
)
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.encoding import (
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
from fusefield.specs.model import ModelSpec

ENCODING_HEADERS = (
    "encodings/elementwise.cuh",
    "encodings/fourier.cuh",
    "encodings/spherical_harmonics.cuh",
)
_THREADS = 256


def encoding_type(spec: ModelSpec, dtype: torch.dtype) -> str:
    first_planes = first_curvature_planes(spec)[0]

    def of_grid(grid: Grid) -> str:
        planes = (first_planes[grid], len(grid.levels)) if grid in first_planes else (0, 0)
        features = grid.levels[0].first_feature, grid.width
        return template("GridFeatures", inputs_type(grid), *features, *planes)

    tree = node_type(spec.encoding, of_grid)
    n_copied = spec.n_inputs if spec.n_inputs % 2 == 0 and copies_inputs(spec) else 0
    n_verbatim = _count_verbatim_columns(spec.encoding) // 2 * 2
    return template(
        "Encoding",
        CUDA_TYPES[dtype],
        tree,
        spec.n_inputs,
        spec.n_grid_features,
        n_verbatim,
        n_copied,
    )


def inputs_type(leaf: Leaf) -> str:
    if leaf.reads_a_range:
        return template("InputRange", leaf.inputs[0], len(leaf.inputs))
    return template("InputList", *leaf.inputs)


def copies_inputs(spec: ModelSpec) -> bool:
    """Whether the encoding is the inputs unchanged, and then padding."""
    return spec.encoding.leaves == (Identity(1.0, 0.0, inputs=tuple(range(spec.n_inputs))),)


def grid_columns(node: EncodingSpec, first: int = 0) -> dict[Grid, int] | None:
    """The column where each grid's features start, or None if a product changes them."""
    if isinstance(node, Padded):
        return grid_columns(node.leaf, first)
    if not isinstance(node, Composite):
        return {node: first} if isinstance(node, Grid) else {}
    columns: dict[Grid, int] = {}
    for child in node.children:
        found = grid_columns(child, first)
        if found is None or (found and node.reduction == "Product"):
            return None
        columns |= found
        first += child.width if node.reduction == "Concatenation" else 0
    return columns


def first_curvature_planes(spec: ModelSpec) -> tuple[dict[Grid, int], int]:
    """Where each grid's planes of curvatures start, and how many there are in all."""
    firsts, n_planes = {}, 0
    for grid in spec.grids:
        if grid.interpolation != "Nearest":
            firsts[grid] = n_planes
            n_planes += len(grid.levels) * len(grid.inputs)
    return firsts, n_planes


def encode(work: Workspace, output_dtype: torch.dtype, rows: Argument) -> Launch:
    per_thread = 8 if work.spec.encoding.width % 8 == 0 and output_dtype.itemsize == 2 else 4
    types = encoding_type(work.spec, work.dtype), work.real_type, CUDA_TYPES[output_dtype]
    kernel = template("Encode", *types, per_thread)
    n_blocks = ceil_div(work.capacity * work.spec.encoding.width, per_thread * _THREADS)
    n_blocks = min(n_blocks, 32 * work.limits.n_multiprocessors)
    return Launch(
        "encode",
        kernel,
        (n_blocks, 1),
        _THREADS,
        dict(batch=work.batch, outputs=rows),
        0,
        ENCODING_HEADERS,
    )


def tangents(work: Workspace) -> Launch:
    """Fills `work.tangents`, which a network reads."""
    kernel = template("EncodeTangent", encoding_type(work.spec, work.dtype))
    blocks = ceil_div(work.capacity, _THREADS), 1
    return Launch(
        "encode_tangent", kernel, blocks, _THREADS, dict(batch=work.batch), 0, ENCODING_HEADERS
    )


def feature_gradient(
    work: Workspace, upstream_type: str, upstream: Struct, planes: Struct
) -> Launch:
    return Launch(
        "encode_feature_gradient",
        template(
            "EncodeFeatureGradient",
            encoding_type(work.spec, work.dtype),
            work.real_type,
            upstream_type,
        ),
        (work.capacity // 64, ceil_div(work.spec.n_grid_features, 32)),
        _THREADS,
        dict(batch=work.batch, upstream=upstream, planes=planes),
        64 * 33 * (8 if work.is_dual else 4),
        ENCODING_HEADERS,
    )


def input_gradient(
    work: Workspace, upstream_type: str, upstream: Struct, curvatures: Argument
) -> Launch:
    # Lanes share an input where it has a long run of columns, so that they read neighbours.
    elementwise = Fourier | Frequency | TriangleWave | OneBlob
    leaves = [leaf for leaf in work.spec.encoding.leaves if isinstance(leaf, elementwise)]
    columns_per_input = sum(leaf.width for leaf in leaves) / work.spec.n_inputs
    shares = 8 if columns_per_input >= 32 else 4 if columns_per_input >= 8 else 1
    shares = shares if work.spec.network is None else 1
    return Launch(
        "encode_input_gradient",
        template(
            "EncodeInputGradient",
            encoding_type(work.spec, work.dtype),
            work.real_type,
            upstream_type,
            shares,
        ),
        (ceil_div(work.capacity * work.spec.n_inputs * shares, _THREADS), 1),
        _THREADS,
        dict(
            batch=work.batch,
            upstream=upstream,
            curvatures=curvatures,
            input_gradient=SLOTS.input_gradient,
        ),
        0,
        ENCODING_HEADERS,
    )


def _count_verbatim_columns(node: EncodingSpec) -> int:
    """How many leading columns are grid features and nothing else."""
    if isinstance(node, Padded):
        return _count_verbatim_columns(node.leaf)
    if not isinstance(node, Composite) or node.reduction != "Concatenation":
        return node.width if isinstance(node, Grid) else 0
    total = 0
    for child in node.children:
        n_columns = _count_verbatim_columns(child)
        total += n_columns
        if n_columns < child.width:
            break
    return total


def node_type(node: EncodingSpec, of_grid: Callable[[Grid], str]) -> str:
    match node:
        case Composite():
            return _join(node.reduction, [node_type(child, of_grid) for child in node.children])
        case Padded(leaf=leaf):
            parts = [node_type(leaf, of_grid), template("Padding", node.n_columns, leaf.pad_value)]
            return _join("Concatenation", parts[::-1] if leaf.pad_in_front else parts)
        case Grid():
            return of_grid(node)
        case Fourier():
            bits = [float_bits(number) for row in node.frequencies for number in row]
            return template("Fourier", inputs_type(node), *bits)
        case SphericalHarmonics():
            return template("SphericalHarmonics", node.degree, inputs_type(node))
        case Identity():
            wave = template("Identity", float_bits(node.scale), float_bits(node.offset))
        case Frequency():
            wave = template("Frequency", node.n_frequencies)
        case TriangleWave():
            wave = template("TriangleWave", node.n_frequencies)
        case OneBlob():
            wave = template("OneBlob", node.n_bins, node.edge_period)
        case _:
            assert isinstance(node, Empty)
            return "Empty"
    return template("Elementwise", wave, inputs_type(node))


def _join(rule: str, types: Sequence[str]) -> str:
    if len(types) == 1:
        return types[0]
    middle = len(types) // 2
    return template("Join", rule, _join(rule, types[:middle]), _join(rule, types[middle:]))
