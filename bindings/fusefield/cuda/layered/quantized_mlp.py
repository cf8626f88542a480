"""The launches of a quantised network that fits in one kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from fusefield.cuda.encodings import grid, splines
from fusefield.cuda.encodings.tree import ENCODING_HEADERS, encoding_type
from fusefield.cuda.fused import grid_network
from fusefield.cuda.fused.mlp_budget import GROUP_THREADS, TILE_ROWS, count_groups
from fusefield.cuda.launch import NULL, RING_BYTES, Launch, Limits, Slot, Struct, ceil_div, template
from fusefield.cuda.layered import quantized_tables
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.slots import SLOTS
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import QuantizedLayer

# These follow a plan's other values.
_WEIGHTS, _FACTORS, _BIASES, _FEATURE_FACTORS, _SCALES = (
    Slot(1 + len(SLOTS) + i) for i in range(5)
)

_MAX_SIZE = 256  # of any layer, whose values a tile holds in registers
_MAX_SKIP = 31
_PIECE_ROWS = 64
_FACTOR_BYTES = 12
_MAX_SLOTS = 3
_SPARE_REGISTERS = 24
_PACK_THREADS = 256


class _Packed(NamedTuple):
    """A layer as quantized/shape.cuh lays it out."""

    n_rows: int
    weight_bytes: int

    @property
    def row_bytes(self) -> int:
        return self.weight_bytes + _FACTOR_BYTES


def can_fuse(layers: list[QuantizedLayer]) -> bool:
    return (
        len(layers) > 1
        and max(layers[0].n_columns, layers[0].n_rows, layers[-1].n_rows) <= _MAX_SIZE
        and not any(layer.skips for layer in layers[_MAX_SKIP + 1 :])
    )


def reads_table_codes(spec: ModelSpec) -> bool:
    """If not, `params` must hold the tables in float32."""
    return all(each.has_tcnn_form for each in spec.grids)


def infer(work: Workspace, layers: list[QuantizedLayer], dtype: torch.dtype) -> list[Launch]:
    """`work` is for the encoding alone, in float16."""
    packed, shape, network = _packed(layers), _shape_type(layers, dtype), layers[0].network
    all_bytes = sum(layer.n_rows * layer.row_bytes for layer in packed)
    stored: Struct = dict(weights=_WEIGHTS, factors=_FACTORS, biases=_BIASES, pieces=NULL)
    source, shared_bytes, launches = template("ResidentPieces", shape), all_bytes, []
    if all_bytes > work.limits.shared_bytes:
        source, shared_bytes = _stream(packed, shape, work.limits)
        stored["pieces"] = work.allocate(all_bytes)
        kernel, blocks = template("PackQuantized", shape), ceil_div(all_bytes // 16, _PACK_THREADS)
        launches.append(Launch("quantized_pack", kernel, (blocks, 1), _PACK_THREADS, stored))

    encoding = encoding_type(work.spec, work.dtype)
    output_activation = activation_type(network, layers[-1].activation)
    kind = template("QuantizedNetwork", shape, encoding, output_activation, source)
    arguments: Struct = dict(layers=stored, feature_factors=_FEATURE_FACTORS)
    joined = grid_network.Network(kind, arguments, shared_bytes, ("quantized/network.cuh",))
    fits = (
        not launches and grid_network.least_shared_bytes(work, joined) <= work.limits.shared_bytes
    )
    if fits and grid_network.pays(replace(work, spec=replace(work.spec, network=network))):
        return _with_grid(work, joined, dtype)

    work = replace(work, features=work.allocate(work.feature_bytes))
    launch = Launch(
        "quantized_mlp",
        template("QuantizedMlp", encoding, kind),
        (min(work.limits.n_multiprocessors, work.capacity // TILE_ROWS), 1),
        GROUP_THREADS * count_groups(_registers(layers)),
        dict(batch=work.batch, network=arguments, outputs=SLOTS.outputs),
        shared_bytes,
        ENCODING_HEADERS,
    )
    return [*launches, *_gather(work, dtype), launch]


def _gather(work: Workspace, dtype: torch.dtype) -> list[Launch]:
    launches, reads_codes = [], reads_table_codes(work.spec)
    for each in work.spec.grids:
        if each.has_tcnn_form:
            codes = quantized_tables.as_codes(work.spec, each, dtype, SLOTS.params, _SCALES)
            launches += grid.gather(work, each, False, codes if reads_codes else None)
        else:
            launches += splines.gather(work, each)
    return launches


def _with_grid(work: Workspace, network: grid_network.Network, dtype: torch.dtype) -> list[Launch]:
    """That kernel is bound by its instructions, so it gets tables that need no decoding."""
    spec, halves = work.spec, work.allocate(2 * work.spec.n_params)
    return [
        *quantized_tables.expand(spec, dtype, SLOTS.params, _SCALES, torch.float16, halves),
        grid_network.launch(
            work, quantized_tables.as_expanded(spec, spec.grids[0], halves), network, NULL
        ),
    ]


def _n_codes(width: int) -> int:
    return ceil_div(width, 32) * 32


def _packed(layers: list[QuantizedLayer]) -> list[_Packed]:
    n_inputs, width = layers[0].n_columns, _n_codes(layers[0].n_rows)
    packed = [_Packed(width, width + layer.skips * _n_codes(n_inputs)) for layer in layers[1:]]
    return [
        _Packed(width, 2 * n_inputs),
        *packed[:-1],
        packed[-1]._replace(n_rows=layers[-1].n_rows),
    ]


def _shape_type(layers: list[QuantizedLayer], dtype: torch.dtype) -> str:
    first, network = layers[0], layers[0].network
    types = quantized_tables.CODE_TYPES[dtype], activation_type(network, first.activation)
    sizes = first.n_columns, first.n_rows, len(layers) - 1, network.n_outputs
    skips = sum(layer.skips << i for i, layer in enumerate(layers))
    return template("QuantizedShape", *types, *sizes, network.bias, f"{skips}u")


def _stream(packed: list[_Packed], shape: str, limits: Limits) -> tuple[str, int]:
    """Groups wait for each other at every slot, so slots are as large as two of them can be."""
    room, n_rows = limits.shared_bytes - RING_BYTES, _MAX_SIZE

    def slot_bytes() -> int:
        return (
            ceil_div(max(min(n_rows, each.n_rows) * each.row_bytes for each in packed), 128) * 128
        )

    while n_rows > _PIECE_ROWS and 2 * slot_bytes() > room:
        n_rows //= 2
    n_slots = min(room // slot_bytes(), _MAX_SLOTS)
    kind = template("StreamedPieces", shape, n_slots, n_rows, slot_bytes())
    return kind, n_slots * slot_bytes() + RING_BYTES


def _registers(layers: list[QuantizedLayer]) -> int:
    """A thread's need: a layer's inputs and codes, what skips will read, and sums."""
    n_inputs, width = layers[0].n_columns, _n_codes(layers[0].n_rows)
    of_skips = _n_codes(n_inputs) // 8 * any(layer.skips for layer in layers)
    # ptxas starts a piece's product while it finishes the one before.
    n_sums = min(max(width, layers[-1].n_rows), 2 * _PIECE_ROWS) // 2
    return max(n_inputs // 4, width // 8) + width // 8 + n_sums + of_skips + _SPARE_REGISTERS
