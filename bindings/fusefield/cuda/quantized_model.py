"""Runs a quantised model: its tables through the encoding's kernels, its layers in 8 bits."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fusefield.cuda.activation import activation_type
from fusefield.cuda.device import Device
from fusefield.cuda.gemm import ELEMENT_TYPES, Epilogue, Gemm, Rows
from fusefield.cuda.launch import Launch, Limits, Slot, ceil_div, template
from fusefield.cuda.model import ModelKernels
from fusefield.cuda.schedule import MAX_SCRATCH_BYTES, Schedule
from fusefield.cuda.workspace import N_SAMPLES, Workspace, X
from fusefield.reference.quantized import Quantized
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import level_sizes, quantized_layers

_WEIGHTS, _FIRST_WEIGHTS, _FACTORS, _OUTPUTS, _BIASES, _FEATURE_FACTORS = map(Slot, range(3, 9))
_THREADS = 256
_MAX_CHUNK = 2**18


def has_kernels(spec: ModelSpec, dtype: torch.dtype, limits: Limits) -> bool:
    return spec.encoding.width > 0 and (dtype is torch.int8 or limits.arch >= 89)


def layer_launches(work: Workspace) -> list[Launch]:
    layers = quantized_layers(work.spec)
    widest = max((layer.n_columns for layer in layers[1:]), default=0)
    turns = [work.allocate(work.capacity * widest) for _ in range(2)]
    launches, inputs = [], Rows(X, work.spec.encoding.width)
    for i, layer in enumerate(layers):
        operands, weights = work.dtype, _WEIGHTS + layer.first_weight
        if i == 0:
            operands, weights = torch.float16, _FIRST_WEIGHTS
        if layer is layers[-1]:
            n, dtype = work.spec.n_outputs, torch.float32
            results = Rows(_OUTPUTS, n)
        else:
            n, dtype = layer.n_rows, work.dtype
            results = Rows(turns[i % 2], layers[i + 1].n_columns)
        if layer.skips:
            launches.append(_append_features(work, inputs))
        activation = activation_type(layer.network, layer.activation)
        requantize = template("Requantize", ELEMENT_TYPES[dtype], activation, layer.network.bias)
        arguments = _FACTORS + 8 * layer.first_row, _BIASES + 4 * layer.first_row
        epilogue = Epilogue(requantize, arguments, dtype)
        gemm = Gemm(operands, False, work.limits, N_SAMPLES, work.capacity)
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
        (X, _FEATURE_FACTORS, codes, N_SAMPLES, n_features, to.stride),
    )


def table_launch(spec: ModelSpec, dtype: torch.dtype) -> Launch:
    sizes = level_sizes(spec)
    blocks = ceil_div(max(sizes), 16 * _THREADS), len(sizes)
    kernel = template("ExpandTables", dtype is torch.float8_e4m3fn)
    return Launch("expand_tables", kernel, blocks, _THREADS, tuple(map(Slot, range(4))))


class QuantizedKernels:
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device, device: torch.device):
        self._spec, self._gpu = spec, gpu
        encoding = ModelSpec(spec.n_inputs, spec.encoding, None)
        self._encoding = ModelKernels(encoding, torch.float16, gpu)
        self._expand = gpu.plan([table_launch(spec, dtype)] if spec.grids else [])
        starts = [0, *itertools.accumulate(level_sizes(spec))]
        self._level_starts = torch.tensor(starts, dtype=torch.int64, device=device)
        self._layers = quantized_layers(spec)
        if self._layers:
            widest = max(layer.n_columns for layer in self._layers)
            row_bytes = 2 * (widest + spec.encoding.width + spec.n_grid_features)
            chunk = min(1 << (MAX_SCRATCH_BYTES // row_bytes).bit_length() - 1, _MAX_CHUNK)
            self._schedule = Schedule(spec, dtype, gpu, layer_launches, chunk)

    def infer(self, x: Tensor, model: Quantized) -> Tensor:
        tables = x.new_empty(model.tables.shape)
        arguments = model.tables, model.level_scales, self._level_starts, tables
        self._gpu.run(self._expand, *(tensor.data_ptr() for tensor in arguments))
        if not self._layers:
            return self._encoding.infer(x, tables, torch.float32)

        outputs = x.new_empty((x.shape[0], self._spec.n_outputs))
        first_weights = model.weights[self._layers[0].weights].half()  # every code is exact in it
        for first in range(0, x.shape[0], self._schedule.chunk):
            rows = slice(first, first + self._schedule.chunk)
            encoded = self._encoding.infer(x[rows], tables, torch.float16)
            n = encoded.shape[0]
            ready = self._schedule[n]
            others = model.weights, first_weights, model.factors, outputs[rows]
            optional = model.biases, model.feature_factors
            addresses = (0 if each is None else each.data_ptr() for each in (*others, *optional))
            values = encoded.data_ptr(), n, *addresses
            self._gpu.run_with_scratch(ready.plan, ready.scratch_bytes, *values)
        return outputs
