"""A network of any shape as launches, one matrix product after another.

`X` holds the encoded inputs. A forward pass may leave a record of every hidden layer in `FEATURES`,
which the backward pass reads.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fusefield.cuda.activation import activation_type
from fusefield.cuda.gemm import Epilogue, Gemm, padded
from fusefield.cuda.launch import CUDA_TYPES, NULL, Launch, Slot, ceil_div, template
from fusefield.cuda.workspace import (
    FEATURES,
    FIRST_SINK_SLOT,
    INPUT_GRADIENT,
    N_SAMPLES,
    PARAMS,
    ROWS,
    Workspace,
    X,
)

_GRADIENT, _ADDS_TO_GRADIENT = Slot(FIRST_SINK_SLOT), Slot(FIRST_SINK_SLOT + 1)
_THREADS = 256
_HEAD_THREADS = 1024
_SCALE_BYTES = 8
_SLOPE_BITS = {"None": 0, "ReLU": 1, "LeakyReLU": 1}  # the others take a whole value


class _Matrix(NamedTuple):
    offset: int  # in bytes, within the parameters
    n_rows: int
    n_columns: int

    @property
    def padded_shape(self) -> tuple[int, int]:
        return padded(self.n_rows), padded(self.n_columns)


class Layers:
    """Plans one pass."""

    def __init__(self, work: Workspace, tf32: bool) -> None:
        assert work.spec.network
        self._work, self._network = work, work.spec.network
        self._gemm = Gemm(work.dtype, tf32, work.limits, N_SAMPLES, work.capacity)
        self._matrices = []
        offset = 0
        for n_rows, n_columns in self._network.matrices:
            self._matrices.append(_Matrix(offset, n_rows, n_columns))
            offset += 4 * n_rows * n_columns
        self._largest_matrix = max(padded(r) * padded(c) for r, c in self._network.matrices)
        self._activation = activation_type(self._network, self._network.activation)

        width = padded(self._network.n_neurons) if self._network.n_hidden_layers else 0
        slope_bits = _SLOPE_BITS.get(self._network.activation, 8 * work.dtype.itemsize)
        self._values_bytes = work.capacity * width * work.dtype.itemsize
        self._layer_bytes = self._values_bytes + self._gemm.n_tile_elements(width) * slope_bits // 8
        self.record_bytes = self._network.n_hidden_layers * self._layer_bytes

    def forward(self, output_dtype: torch.dtype | None, records: bool) -> list[Launch]:
        """Without `output_dtype` it only makes the record."""
        work = self._work
        weights = work.allocate(self._largest_matrix * work.dtype.itemsize)
        turns = [] if records else [work.allocate(self._values_bytes) for _ in range(2)]
        launches, inputs = [], X
        for i, matrix in enumerate(self._matrices[:-1]):
            values = self._values(i) if records else turns[i % 2]
            activate = template("Activate", work.storage_type, self._activation, records)
            epilogue = Epilogue(activate, (self._slopes(i) if records else NULL,), work.dtype)
            launches += [
                self._pad(matrix, weights, backward=False),
                self._gemm.by_weights(inputs, weights, values, *matrix.padded_shape, epilogue),
            ]
            inputs = values
        if output_dtype:
            activation = self._network.output_activation
            launches += self._last_layer(inputs, weights, ROWS, output_dtype, activation)
        return launches

    def backward(self, upstream_dtype: torch.dtype, wanted: tuple[bool, bool]) -> list[Launch]:
        """To the float32 gradients of the encoded inputs and of the weights, each if `wanted`."""
        work, gemm = self._work, self._gemm
        wants_inputs, wants_weights = wanted
        shapes = [matrix.padded_shape for matrix in self._matrices]
        weights = work.allocate(self._largest_matrix * work.dtype.itemsize)
        shares = work.allocate(4 * max(gemm.n_splits(m, n) * m * n for m, n in shapes))
        scales = work.allocate(_SCALE_BYTES * len(shapes))
        turns = [work.allocate(self._values_bytes) for _ in range(2)]
        deltas = work.allocate(work.capacity * shapes[-1][0] * work.dtype.itemsize)

        launches = self._head(upstream_dtype, weights, deltas, scales)
        for i, matrix in reversed(list(enumerate(self._matrices))):
            m, n = shapes[i]
            scale = scales + _SCALE_BYTES * i
            unscale = Epilogue("Unscale", (scale,), torch.float32)
            if wants_weights:
                launches += [
                    gemm.over_samples(deltas, self._inputs(i), shares, m, n, unscale),
                    _add_splits(matrix, shares, gemm.n_splits(m, n)),
                ]
            if i:
                differentiate = template("Differentiate", work.storage_type, self._activation)
                arguments = self._slopes(i - 1), scale, scale + -_SCALE_BYTES
                results, epilogue = turns[i % 2], Epilogue(differentiate, arguments, work.dtype)
            elif wants_inputs:
                results, epilogue = INPUT_GRADIENT, unscale
            else:
                break
            launches += [
                self._pad(matrix, weights, backward=True),
                gemm.by_weights(deltas, weights, results, n, m, epilogue),
            ]
            deltas = results
        return launches

    def _values(self, layer: int) -> Slot:
        return FEATURES + layer * self._layer_bytes

    def _slopes(self, layer: int) -> Slot:
        return self._values(layer) + self._values_bytes

    def _inputs(self, layer: int) -> Slot:
        return self._values(layer - 1) if layer else X

    def _last_layer(
        self, inputs: Slot, weights: Slot, outputs: Slot, dtype: torch.dtype, activation: str
    ) -> list[Launch]:
        matrix = self._matrices[-1]
        activate = template(
            "Activate", CUDA_TYPES[dtype], activation_type(self._network, activation), False
        )
        n, k = self._network.n_outputs, matrix.padded_shape[1]
        return [
            self._pad(matrix, weights, backward=False),
            self._gemm.by_weights(
                inputs, weights, outputs, n, k, Epilogue(activate, (NULL,), dtype)
            ),
        ]

    def _head(
        self, upstream_dtype: torch.dtype, weights: Slot, deltas: Slot, scales: Slot
    ) -> list[Launch]:
        work, network = self._work, self._network
        launches, sums = [], None
        if network.output_activation != "None":
            sums = work.allocate_planes(network.n_outputs)
            inputs = self._inputs(network.n_hidden_layers)
            launches = self._last_layer(inputs, weights, sums, torch.float32, "None")
        n_threads = work.capacity * network.n_padded_outputs // 8
        n_blocks = min(ceil_div(n_threads, _HEAD_THREADS), 2 * work.limits.n_multiprocessors)
        activation = activation_type(network, network.output_activation)
        kernel = template("LayerHead", work.storage_type, CUDA_TYPES[upstream_dtype], activation)
        arguments = (ROWS, sums or NULL, deltas, work.allocate(4 * n_blocks), scales, N_SAMPLES)
        sizes = network.n_outputs, network.n_padded_outputs, len(self._matrices)
        return launches + [
            Launch(
                "layer_head",
                kernel,
                (n_blocks, 1),
                _HEAD_THREADS,
                (*arguments, *sizes, stores),
                4 * _HEAD_THREADS // 32,
            )
            for stores in (0, 1)
        ]

    def _pad(self, matrix: _Matrix, to: Slot, backward: bool) -> Launch:
        shape, strides = (matrix.n_rows, matrix.n_columns), (matrix.n_columns, 1)
        if backward != self._gemm.transposes_weights:
            shape, strides = shape[::-1], strides[::-1]
        n_rows, n_columns = map(padded, shape)
        return Launch(
            "layer_weights",
            template("PadWeights", self._work.storage_type),
            (ceil_div(n_rows * n_columns, 4 * _THREADS), 1),
            _THREADS,
            (PARAMS + matrix.offset, to, *shape, *strides, n_rows, n_columns),
        )


def _add_splits(matrix: _Matrix, shares: Slot, n_splits: int) -> Launch:
    sizes = matrix.n_rows, matrix.n_columns, *matrix.padded_shape, n_splits
    return Launch(
        "layer_weights",
        "AddSplits",
        (ceil_div(matrix.n_rows * matrix.n_columns, _THREADS), 1),
        _THREADS,
        (shares, _GRADIENT + matrix.offset, _ADDS_TO_GRADIENT, *sizes),
    )
