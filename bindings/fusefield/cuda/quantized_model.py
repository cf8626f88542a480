"""Runs a quantised model: its tables through the encoding's kernels, its layers in 8 bits."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fusefield.cuda.activation import activation_type
from fusefield.cuda.device import Device
from fusefield.cuda.gemm import ELEMENT_TYPES, Epilogue, Gemm
from fusefield.cuda.launch import Launch, Limits, Slot, ceil_div, template
from fusefield.cuda.model import ModelKernels
from fusefield.cuda.schedule import MAX_SCRATCH_BYTES, Schedule
from fusefield.cuda.workspace import N_SAMPLES, Workspace, X
from fusefield.reference.quantized import Quantized
from fusefield.specs.model import ModelSpec
from fusefield.specs.quantized import level_sizes, quantized_layers

_WEIGHTS, _FIRST_WEIGHTS, _FACTORS, _OUTPUTS = map(Slot, range(3, 7))
_THREADS = 256
_MAX_CHUNK = 2**18


def has_kernels(spec: ModelSpec, dtype: torch.dtype, limits: Limits) -> bool:
    return spec.encoding.width > 0 and (dtype is torch.int8 or limits.arch >= 89)


def layer_launches(work: Workspace) -> list[Launch]:
    layers = quantized_layers(work.spec)
    turns = [work.allocate(work.capacity * layers[0].n_rows) for _ in range(2)]
    launches, inputs = [], X
    for i, layer in enumerate(layers):
        operands, weights = work.dtype, _WEIGHTS + layer.first_weight
        if i == 0:
            operands, weights = torch.float16, _FIRST_WEIGHTS
        results, n, dtype = turns[i % 2], layer.n_rows, work.dtype
        if layer is layers[-1]:
            results, n, dtype = _OUTPUTS, work.spec.n_outputs, torch.float32
        requantize = template(
            "Requantize", ELEMENT_TYPES[dtype], activation_type(layer.network, layer.activation)
        )
        epilogue = Epilogue(requantize, (_FACTORS + 8 * layer.first_row,), dtype)
        gemm = Gemm(operands, False, work.limits, N_SAMPLES, work.capacity)
        launches.append(gemm.by_weights(inputs, weights, results, n, layer.n_columns, epilogue))
        inputs = results
    return launches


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
            row_bytes = 2 * (self._layers[0].n_rows + spec.encoding.width + spec.n_grid_features)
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
            values = encoded.data_ptr(), n, *(tensor.data_ptr() for tensor in others)
            self._gpu.run_with_scratch(ready.plan, ready.scratch_bytes, *values)
        return outputs
