"""A network of any shape as launches, one matrix product after another.

A forward pass may leave a record of every layer, which later passes read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fusefield.cuda.launch import (
    CUDA_TYPES,
    NULL,
    Argument,
    Int64,
    Launch,
    Slot,
    Struct,
    ceil_div,
    template,
)
from fusefield.cuda.layered import between
from fusefield.cuda.layered.between import Block, Layer, Scaled
from fusefield.cuda.layered.gemm import TILE_HEIGHT, Epilogue, Gemm, Rows, padded
from fusefield.cuda.layered.padded_weights import PaddedWeights
from fusefield.cuda.layered.slots import SLOTS
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.workspace import Workspace

_LINE_BYTES = 128

# The epilogue for a hidden layer's index, and for the members of `ChainRuleArgs` after `slopes`.
ChainRule = Callable[[int, Struct], Epilogue]


class Record(NamedTuple):
    inputs: list[Rows]  # of every layer
    slopes: list[Slot]  # of the hidden ones, or none at all


class Curvatures(NamedTuple):
    """Of one hidden layer, in the order of its slopes and times `factor`."""

    values: Slot | Int64
    scale: Slot | Int64
    factor: float


class Gradients(NamedTuple):
    """What a walk back through the layers computes, in float32."""

    of_encoded: Slot | None
    of_weights: bool
    of_biases: bool
    adds: Slot | Int64  # whether those of the parameters are added to what is there


def plain_activation(dtype: torch.dtype, activation: str, biases: Slot | Int64 = NULL) -> Epilogue:
    kind = template("Activate", CUDA_TYPES[dtype], activation, 0, biases is not NULL)
    return Epilogue(kind, _activate_arguments(biases), dtype)


def unscale(left: Slot | Int64, right: Slot | Int64 = NULL) -> Epilogue:
    return Epilogue("Unscale", dict(left=left, right=right), torch.float32)


def chain_of(source: Scaled, target: Scaled, column_sums: Argument = NULL) -> Struct:
    return {"from": source.scale, "to": target.scale, "column_sums": column_sums}


def _activate_arguments(
    biases: Argument, slopes: Argument = NULL, curvatures: Curvatures | None = None
) -> Struct:
    values, scale, factor = curvatures or (NULL, NULL, 0.0)
    return dict(
        biases=biases,
        slopes=slopes,
        curvatures=values,
        curvature_scale=scale,
        curvature_factor=factor,
    )


class Layers:
    """Plans one pass."""

    def __init__(self, work: Workspace, tf32: bool) -> None:
        assert work.spec.network
        self.work, self.network = work, work.spec.network
        self.gemm = Gemm(work.dtype, tf32, work.limits, SLOTS.n_samples, work.capacity)
        self.layers = between.layers_of(self.network)
        self.width = padded(self.network.n_neurons) if self.network.n_hidden_layers else 0
        self._activation = activation_type(self.network, self.network.activation)
        bits = self.network.hidden.slope_bits
        slope_bits = 8 * work.dtype.itemsize if bits is None else bits
        self.slope_bytes = self.gemm.n_tile_elements(self.width) * slope_bits // 8

        self.weights = PaddedWeights(work, self.layers)
        self.record_bytes = 0
        self.record = self.new_record(self._extend_record)

    def new_record(self, allocate: Callable[[int], Slot]) -> Record:
        strides = [self.stride_of(layer) for layer in self.layers]
        inputs = [
            Rows(allocate(self.row_bytes(stride)) if i or layer.skip else SLOTS.encoded, stride)
            for i, (layer, stride) in enumerate(zip(self.layers, strides, strict=True))
        ]
        return Record(inputs, [allocate(self.slope_bytes) for _ in self.layers[1:]])

    def stride_of(self, layer: Layer) -> int:
        """Of a layer's inputs. Those that a skip connection lengthens fill whole cache lines."""
        n_columns, line = layer.padded_shape[1], _LINE_BYTES // self.work.dtype.itemsize
        return ceil_div(n_columns, line) * line if layer.skip else n_columns

    def row_bytes(self, stride: int) -> int:
        return self.work.capacity * stride * self.work.dtype.itemsize

    def forward(self, output_dtype: torch.dtype | None, records: bool) -> list[Launch]:
        """Without `output_dtype` it only makes the record."""
        record = self.record if records else self._passing_record()
        launches = self.fill(record)
        if output_dtype:
            activation = activation_type(self.network, self.network.output_activation)
            launches += self._last_layer(record, SLOTS.outputs, output_dtype, activation)
        return self.weights.ahead_of(launches)

    def backward(self, upstream_dtype: torch.dtype, wanted: tuple[bool, bool]) -> list[Launch]:
        """To the float32 gradients of the encoded inputs and of the parameters, if `wanted`."""
        of_encoded = SLOTS.encoded_gradient if wanted[0] else None
        gradients = Gradients(of_encoded, wanted[1], wanted[1], SLOTS.first_sample)
        launches, sums = self.output_sums(self.record)
        head, deltas, scales = self.head(upstream_dtype, sums)
        inputs, rule = self.own_inputs(self.record), self.by_slopes(self.record)
        launches += head + self.walk_back(deltas, scales, inputs, rule, gradients)
        return self.weights.ahead_of(launches)

    def fill(self, record: Record, curvatures: Sequence[Curvatures] = ()) -> list[Launch]:
        """Runs all but the last layer."""
        work, launches = self.work, []
        order = 2 if curvatures else 1 if record.slopes else 0
        activate = template(
            "Activate", work.storage_type, self._activation, order, self.network.bias
        )
        encoded = Scaled(Rows(SLOTS.encoded, self.network.n_inputs))
        for i, (layer, inputs) in enumerate(zip(self.layers, record.inputs, strict=True)):
            if layer.skip:
                starts = (0, layer.own.padded_shape[1]) if i == 0 else (self.width,)
                for start in starts:
                    target = Scaled(self.from_column(inputs, start))
                    launches.append(between.copy_rows(work, encoded, self.network.n_inputs, target))
            if i < self.network.n_hidden_layers:
                slopes = record.slopes[i] if record.slopes else NULL
                bends = curvatures[i] if curvatures else None
                arguments = _activate_arguments(self.weights.biases(layer), slopes, bends)
                epilogue = Epilogue(activate, arguments, work.dtype)
                launches += self.through(layer, inputs, record.inputs[i + 1], epilogue)
        return launches

    def through(
        self, layer: Layer, inputs: Rows, results: Slot | Rows, epilogue: Epilogue, n: int = 0
    ) -> list[Launch]:
        """The layer's first `n` sums, or all its padded ones."""
        m, k = layer.padded_shape
        launches, weights = self.weights.place(layer, self.gemm.transposes_weights)
        return [*launches, self.gemm.by_weights(inputs, weights, results, n or m, k, epilogue)]

    def from_column(self, rows: Rows, column: int) -> Rows:
        return Rows(rows.address + column * self.work.dtype.itemsize, rows.stride)

    def output_sums(self, record: Record) -> tuple[list[Launch], Slot | Int64]:
        """The output activation's inputs, if there is one."""
        if self.network.output_activation == "None":
            return [], NULL
        sums = self.work.allocate_planes(self.network.n_outputs)
        return self._last_layer(record, sums, torch.float32, "NoneActivation"), sums

    def head(
        self, upstream_dtype: torch.dtype, sums: Slot | Int64
    ) -> tuple[list[Launch], Scaled, Iterator[Slot]]:
        """The last layer's deltas, and a scale for those of each other layer."""
        activation = activation_type(self.network, self.network.output_activation)
        sizes = self.network.n_outputs, self.network.n_hidden_layers
        return between.to_scaled(
            self.work, SLOTS.upstream, upstream_dtype, *sizes, activation, sums
        )

    def by_slopes(self, record: Record) -> ChainRule:
        work = self.work
        kind = template("Differentiate", work.storage_type, self._activation, self.network.bias)
        return lambda i, chain: Epilogue(kind, dict(slopes=record.slopes[i], **chain), work.dtype)

    def walk_back(
        self,
        deltas: Scaled,
        scales: Iterator[Slot],
        inputs: Sequence[Scaled],
        rule: ChainRule,
        wanted: Gradients,
    ) -> list[Launch]:
        """From the last layer's `deltas`. `inputs` are each layer's, without those of skips."""
        work, gemm = self.work, self.gemm
        shares = work.allocate(4 * self._n_share_floats())
        turns = [work.allocate(self.row_bytes(self.width)) for _ in range(2)]
        sums_columns = wanted.of_biases and self.network.bias
        n_summed_rows = ceil_div(work.capacity, TILE_HEIGHT) * gemm.column_sums_per_tile
        column_sums = work.allocate(4 * n_summed_rows * self.width * sums_columns)
        skips, n_encoded = self.network.skip_connections, self.network.n_inputs
        addend = work.allocate_planes(n_encoded if skips else 0)

        launches: list[Launch] = []
        of_encoded = wanted.of_encoded  # the first block that reads them writes, and others add
        to_sum, rows_per_tile = deltas, None
        for i, layer in reversed(list(enumerate(self.layers))):
            if wanted.of_biases and layer.biases:
                sink = SLOTS.gradient, wanted.adds, layer.biases
                launches += between.sum_columns(work, to_sum, rows_per_tile, shares, *sink)
            for block, source in ((layer.own, i), (layer.skip, 0)):
                if block and wanted.of_weights:
                    operands = deltas, inputs[source]
                    launches += self._weight_gradient(block, *operands, shares, wanted.adds)
                if block and source == 0 and of_encoded and wanted.of_encoded:
                    launches += self._back_through(block, deltas, of_encoded, unscale(deltas.scale))
                    if of_encoded is addend:
                        launches += [between.add_rows(work, addend, wanted.of_encoded, n_encoded)]
                    of_encoded = addend
            if i:
                earlier = Scaled(Rows(turns[i % 2], self.width), next(scales))
                epilogue = rule(
                    i - 1, chain_of(deltas, earlier, column_sums if sums_columns else NULL)
                )
                launches += self._back_through(layer.own, deltas, earlier.rows.address, epilogue)
                deltas, to_sum = earlier, Scaled(Rows(column_sums, self.width), earlier.scale)
                rows_per_tile = gemm.column_sums_per_tile
        return launches

    def own_inputs(self, record: Record) -> list[Scaled]:
        return [
            Scaled(rows)
            for rows in (Rows(SLOTS.encoded, self.network.n_inputs), *record.inputs[1:])
        ]

    def _n_share_floats(self) -> int:
        """For the partial sums of any one block's gradient, or any layer's biases'."""
        blocks = [block for layer in self.layers for block in (layer.own, layer.skip) if block]
        return max(
            m * max(self.gemm.n_splits(m, n) * n, between.MAX_COLUMN_SHARES)
            for m, n in (block.padded_shape for block in blocks)
        )

    def _extend_record(self, n_bytes: int) -> Slot:
        self.record_bytes += n_bytes
        start: Slot = SLOTS.record + (self.record_bytes - n_bytes)
        return start

    def _passing_record(self) -> Record:
        """Layers take turns in two buffers."""
        inputs = self.record.inputs
        strides = [0 if rows.address is SLOTS.encoded else rows.stride for rows in inputs]
        turns = [self.work.allocate(self.row_bytes(max(strides[i::2], default=0))) for i in (0, 1)]
        return Record(
            [Rows(turns[i % 2], n) if n else inputs[i] for i, n in enumerate(strides)], slopes=[]
        )

    def _last_layer(
        self, record: Record, outputs: Slot, dtype: torch.dtype, activation: str
    ) -> list[Launch]:
        epilogue = plain_activation(dtype, activation, self.weights.biases(self.layers[-1]))
        n_outputs = self.network.n_outputs
        return self.through(self.layers[-1], record.inputs[-1], outputs, epilogue, n_outputs)

    def _weight_gradient(
        self, block: Block, deltas: Scaled, inputs: Scaled, shares: Slot, adds: Slot | Int64
    ) -> list[Launch]:
        (m, n), epilogue = block.padded_shape, unscale(deltas.scale, inputs.scale)
        return [
            self.gemm.over_samples(deltas.rows.address, inputs.rows, shares, m, n, epilogue),
            between.add_splits(shares, self.gemm.n_splits(m, n), SLOTS.gradient, adds, block),
        ]

    def _back_through(
        self, block: Block, deltas: Scaled, results: Slot, epilogue: Epilogue
    ) -> list[Launch]:
        (m, n), transposes = block.padded_shape, not self.gemm.transposes_weights
        launches, weights = self.weights.place(Layer(block, None, None), transposes)
        return [*launches, self.gemm.by_weights(deltas.rows, weights, results, n, m, epilogue)]
