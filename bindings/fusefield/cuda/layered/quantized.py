"""Runs a quantised model: its tables through the encoding's kernels, its layers in 8 bits."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.base.tensors import address_of, in_chunks
from fusefield.cuda import nvrtc_library
from fusefield.cuda.device import Device
from fusefield.cuda.encodings.splines import with_products
from fusefield.cuda.fused.kernels import FusedKernels
from fusefield.cuda.launch import Launch, Limits, Slot, Value, ceil_div, slots_of, template
from fusefield.cuda.layered import quantized_mlp, quantized_tables
from fusefield.cuda.layered.gemm import ELEMENT_TYPES, Epilogue, Gemm, Rows
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.schedule import MAX_SCRATCH_BYTES, Schedule
from fusefield.cuda.planning.slots import Values
from fusefield.cuda.planning.workspace import Workspace
from fusefield.reference.quantized import Quantized, mark_non_finite
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import level_sizes, quantized_layers

_THREADS = 256
_MAX_CHUNK = 2**18


class _Values(NamedTuple):
    encoded: Value
    n_samples: Value
    outputs: Value
    weights: Value
    first_weights: Value  # in float16
    factors: Value
    biases: Value
    feature_factors: Value


_SLOTS = slots_of(_Values)


def has_kernels(spec: ModelSpec, dtype: torch.dtype, limits: Limits) -> bool:
    return spec.encoding.width > 0 and (dtype is torch.int8 or limits.arch >= 89)


def compiler_obstacle(spec: ModelSpec, dtype: torch.dtype, limits: Limits) -> str | None:
    """Where NVRTC lacks Ada's FP8 instruction, CUTLASS puts a trap that ends the CUDA context."""
    needs_it = spec.network is not None and dtype is not torch.int8 and limits.arch == 89
    if not needs_it or (found := nvrtc_library.release()) >= nvrtc_library.FIRST_WITH_FLOAT8_ON_ADA:
        return None
    return (
        f"float8 on compute capability 8.9, because NVRTC {nvrtc_library.dotted(found)} cannot"
        " compile it; use torch.int8, or install a PyTorch built for CUDA 12.4 or newer"
    )


def layer_launches(work: Workspace) -> list[Launch]:
    layers = quantized_layers(work.spec)
    widest = max((layer.n_columns for layer in layers[1:]), default=0)
    turns = [work.allocate(work.capacity * widest) for _ in range(2)]
    launches, inputs = [], Rows(_SLOTS.encoded, work.spec.encoding.width)
    for i, layer in enumerate(layers):
        operands, weights = work.dtype, _SLOTS.weights + layer.first_weight
        if i == 0:
            operands, weights = torch.float16, _SLOTS.first_weights
        if layer is layers[-1]:
            n, dtype = work.spec.n_outputs, torch.float32
            results = Rows(_SLOTS.outputs, n)
        else:
            n, dtype = layer.n_rows, work.dtype
            results = Rows(turns[i % 2], layers[i + 1].n_columns)
        if layer.skips:
            launches.append(_append_features(work, inputs))
        activation = activation_type(layer.network, layer.activation)
        requantize = template("Requantize", ELEMENT_TYPES[dtype], activation, layer.network.bias)
        arguments = dict(
            factors=_SLOTS.factors + 8 * layer.first_row, biases=_SLOTS.biases + 4 * layer.first_row
        )
        epilogue = Epilogue(requantize, arguments, dtype)
        gemm = Gemm(operands, False, work.limits, _SLOTS.n_samples, work.capacity)
        launches.append(gemm.by_weights(inputs, weights, results, n, layer.n_columns, epilogue))
        inputs = results
    return launches


def _append_features(work: Workspace, to: Rows) -> Launch:
    n_features = work.spec.encoding.width
    codes = to.address + (to.stride - n_features)
    return Launch(
        "layer_codes",
        template("QuantizeFeatures", ELEMENT_TYPES[work.dtype]),
        (ceil_div(work.capacity * n_features // 2, _THREADS), 1),
        _THREADS,
        dict(
            features=_SLOTS.encoded,
            factors=_SLOTS.feature_factors,
            codes=codes,
            n_samples=_SLOTS.n_samples,
            n_features=n_features,
            stride=to.stride,
        ),
    )


def table_launches(spec: ModelSpec, dtype: torch.dtype) -> list[Launch]:
    return quantized_tables.expand(spec, dtype, Slot(0), Slot(1), torch.float32, Slot(2))


class QuantizedKernels:
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        self._n_outputs, self._dtype, self._gpu = spec.n_outputs, dtype, gpu
        encoding = ModelSpec(spec.n_inputs, spec.encoding, None)
        self._encoding = FusedKernels(encoding, torch.float16, gpu)
        self._n_entries, self._layers = sum(level_sizes(spec)), quantized_layers(spec)
        self._is_fused = quantized_mlp.can_fuse(self._layers)
        reads_codes = self._is_fused and quantized_mlp.reads_table_codes(with_products(encoding))
        expands = spec.grids and not reads_codes
        self._expand = gpu.plan(table_launches(spec, dtype)) if expands else None
        if self._is_fused:
            planner = partial(quantized_mlp.infer, layers=self._layers, dtype=dtype)
            self._schedule = Schedule(with_products(encoding), torch.float16, gpu, planner)
        elif self._layers:
            widest = max(layer.n_columns for layer in self._layers)
            row_bytes = 2 * (widest + spec.encoding.width + spec.n_grid_features)
            chunk = min(1 << (MAX_SCRATCH_BYTES // row_bytes).bit_length() - 1, _MAX_CHUNK)
            self._schedule = Schedule(spec, dtype, gpu, layer_launches, chunk)

    def infer(self, x: Tensor, model: Quantized) -> Tensor:
        """Only the bytes of `model` are read, whatever its tensors' dtypes."""
        tables = self._tables(x, model)
        if self._is_fused:
            return self._in_one_kernel(x, model.tables if tables is None else tables, model)
        tables = x.new_empty(0) if tables is None else tables
        if self._layers:
            return mark_non_finite(self._layer_by_layer(x, tables, model), x)
        return mark_non_finite(self._encoding.infer(x, tables, torch.float32), x)

    def _tables(self, x: Tensor, model: Quantized) -> Tensor | None:
        if self._expand is None:
            return None
        tables = x.new_empty(self._n_entries)
        arguments = model.tables, model.level_scales, tables
        self._gpu.run(self._expand, *map(address_of, arguments))
        return tables

    def _in_one_kernel(self, x: Tensor, tables: Tensor, model: Quantized) -> Tensor:
        n, schedule = x.shape[0], self._schedule
        outputs, params = x.new_empty(n, self._n_outputs), tables.data_ptr()
        layers = model.weights.data_ptr(), model.factors.data_ptr(), address_of(model.biases)
        addresses = *layers, address_of(model.feature_factors), model.level_scales.data_ptr()
        if 0 < n <= schedule.chunk:  # the loop would be a tenth of a small batch's time
            schedule.run(Values(x.data_ptr(), n, params, outputs.data_ptr()), addresses)
            return outputs
        for _, n, (rows, results) in in_chunks(schedule.chunk, x, outputs):
            schedule.run(Values(rows.data_ptr(), n, params, results.data_ptr()), addresses)
        return outputs

    def _layer_by_layer(self, x: Tensor, tables: Tensor, model: Quantized) -> Tensor:
        outputs = x.new_empty(x.shape[0], self._n_outputs)
        first_codes = model.weights[self._layers[0].weights].view(self._dtype)
        first_weights = first_codes.half()  # every code is exact in it
        tensors = model.weights, first_weights, model.factors, model.biases, model.feature_factors
        for _, n, (rows, results) in in_chunks(self._schedule.chunk, x, outputs):
            encoded = self._encoding.infer(rows, tables, torch.float16)
            self._schedule.run(
                _Values(encoded.data_ptr(), n, *map(address_of, (results, *tensors)))
            )
        return outputs
