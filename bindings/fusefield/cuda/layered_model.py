"""Runs a model whose network goes layer by layer, behind the encoding's own kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fusefield.cuda.device import Device
from fusefield.cuda.launch import Launch, ceil_div
from fusefield.cuda.layer_tangents import Request, has_curvatures, second_order
from fusefield.cuda.layers import Layers
from fusefield.cuda.model import ModelKernels, address_of, chunk_seed
from fusefield.cuda.schedule import Schedule, capacity_for
from fusefield.cuda.workspace import Workspace
from fusefield.kernels import Kernels, SecondOrder
from fusefield.reference.grid import Seed
from fusefield.specs.model import ModelSpec
from fusefield.tensors import as_dense

# Beyond this a backward pass makes each chunk's record anew, which takes a third more time.
MAX_KEPT_BYTES = 4 * 2**30
MAX_CHUNK_BYTES = 850 * 2**20
MAX_TANGENT_BYTES = 256 * 2**20  # of the encoding, in a second derivative
_MAX_CHUNK = 2**18
_MIN_CHUNK = 128


class LayeredKernels(Kernels):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device, tf32: bool) -> None:
        self.spec = spec
        self.dtype = dtype
        self.gpu, self._tf32 = gpu, tf32
        self._encoding = ModelKernels(ModelSpec(spec.n_inputs, spec.encoding, None), dtype, gpu)
        self._schedules: dict[object, Schedule] = {}
        self._record_sizes: dict[int, int] = {}
        self.chunk = self.largest_batch(MAX_CHUNK_BYTES)

    def largest_batch(self, n_bytes: int) -> int:
        """The most samples for which all that forward and backward passes hold fits `n_bytes`."""
        # Biases take at most 4% more, which must not halve the chunk.
        assert self.spec.network
        spec, n = replace(self.spec, network=replace(self.spec.network, bias=False)), _MAX_CHUNK
        # Encoded inputs, outputs, the gradients of both, and the grids' features.
        row_bytes = (4 + self.dtype.itemsize) * spec.encoding.width + 8 * spec.n_outputs
        row_bytes += self.dtype.itemsize * spec.n_grid_features
        while n > _MIN_CHUNK:
            work = Workspace(spec, self.dtype, self.gpu.limits, n)
            layers = Layers(work, self._tf32)
            layers.backward(torch.float32, (True, True))
            if work.scratch_bytes + layers.record_bytes + n * row_bytes <= n_bytes:
                break
            n //= 2
        return n

    def infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        outputs = x.new_empty((x.shape[0], self.spec.n_outputs), dtype=output_dtype)
        tables = self._tables(params)
        for rows in self._chunks(x):
            encoded = self._encoding.infer(x[rows], tables, self.dtype)
            self._forward(encoded, params, outputs[rows], None)
        return outputs

    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, for_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs; then the encoded inputs, the chunks' records and the encoding's features."""
        outputs = x.new_empty((x.shape[0], self.spec.n_outputs), dtype=output_dtype)
        encoded, features = self._encoding.forward(x, self._tables(params), self.dtype, for_inputs)
        records = []
        for rows in self._chunks(x):
            part = encoded[rows]
            record = self._new_record(part) if self._n_kept_records(x) else None
            self._forward(part, params, outputs[rows], record)
            records += [] if record is None else [record]
        return outputs, [encoded, *records, *features]

    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        features: Sequence[Tensor],
        wanted: tuple[bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `x` and `params`, each if `wanted`."""
        if not x.shape[0]:
            return x.clone() if wanted[0] else None, torch.zeros_like(params) if wanted[1] else None
        n_records = self._n_kept_records(x)
        encoded, records = features[0], features[1 : 1 + n_records]
        wanted_of_encoding = wanted[0], wanted[1] and bool(self.spec.grids)
        dL_dencoded = x.new_empty(encoded.shape) if any(wanted_of_encoding) else None
        dL_dparams = torch.empty_like(params) if wanted[1] else None
        for i, rows in enumerate(self._chunks(x)):
            dL_dpart = None if dL_dencoded is None else dL_dencoded[rows]
            record = records[i] if records else None
            self._backward(encoded[rows], params, upstream[rows], record, dL_dpart, dL_dparams, i)
        if dL_dencoded is None:
            return None, dL_dparams
        grid_features = features[1 + n_records :]
        dL_dx, dL_dtables = self._encoding.backward(
            x, self._tables(params), dL_dencoded, grid_features, wanted_of_encoding, seed
        )
        if dL_dparams is not None and dL_dtables is not None:
            dL_dparams[self.spec.n_network_params :] = dL_dtables
        return dL_dx, dL_dparams

    def second_order(
        self,
        x: Tensor,
        params: Tensor,
        scalar: SecondOrder,
        kept: Sequence[Tensor],
        wanted: tuple[bool, bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, ...]:
        """The float32 gradients of `x`, `params` and `scalar.upstream`, each if `wanted`."""
        network, n_samples = self.spec.network, x.shape[0]
        assert network
        dL_dx = torch.empty_like(x) if wanted[0] else None
        dL_dparams = torch.zeros_like(params) if wanted[1] else None
        dL_dupstream = x.new_empty(scalar.upstream.shape) if wanted[2] else None
        if not n_samples:
            return dL_dx, dL_dparams, dL_dupstream
        n_records = self._n_kept_records(x)
        encoded, records, features = kept[0], kept[1 : 1 + n_records], kept[1 + n_records :]
        of_encoding = wanted[0], wanted[1] and bool(self.spec.grids), False
        request = Request(
            scalar.upstream.dtype,
            has_value_upstream=scalar.value_upstream is not None,
            has_record=bool(records) and not has_curvatures(network),
            wants_encoded=any(of_encoding),
            wants_params=wanted[1],
            wants_upstream=wanted[2],
        )
        schedule = self._schedule(
            request, partial(second_order, request=request), self.chunk if request.has_record else 0
        )
        chunk, tables = min(schedule.chunk, _MAX_CHUNK), self._tables(params)
        has_value_gradient = request.wants_encoded and request.reaches_values(network)

        # The encoding takes many chunks at once, since each call pays for all of its tables.
        n_rows = max(MAX_TANGENT_BYTES // (12 * network.n_inputs) // chunk, 1) * chunk
        for first in range(0, n_samples, n_rows):
            rows = slice(first, first + n_rows)
            if n_samples > n_rows:
                features = self._encoding.forward(x[rows], tables, self.dtype, True)[1]
            differentiate = partial(
                self._encoding.second_order, x[rows], tables, seed=chunk_seed(seed, first)
            )
            dual = SecondOrder(x.new_empty(encoded[rows].shape), scalar.directions[rows])
            tangents = differentiate(dual, features, (False, False, True))[2]
            assert tangents is not None
            tangents = as_dense(tangents)
            if has_value_gradient:
                dual = dual._replace(value_upstream=torch.empty_like(dual.upstream))
            for row in range(first, min(first + n_rows, n_samples), chunk):
                self._run(
                    schedule,
                    encoded[row : row + chunk],
                    params.data_ptr(),
                    _row_address(scalar.upstream, row),
                    address_of(records[row // chunk] if request.has_record else None),
                    _row_address(dual.upstream, row - first),
                    address_of(dL_dparams),
                    1,
                    _row_address(tangents, row - first),
                    _row_address(scalar.value_upstream, row),
                    _row_address(dual.value_upstream, row - first),
                    _row_address(dL_dupstream, row),
                )
            if request.wants_encoded:
                dL_drows, dL_dtables, _ = differentiate(dual, features, of_encoding)
                if dL_dx is not None and dL_drows is not None:
                    dL_dx[rows] = dL_drows
                if dL_dparams is not None and dL_dtables is not None:
                    dL_dparams[self.spec.n_network_params :] += dL_dtables
        return dL_dx, dL_dparams, dL_dupstream

    def _forward(
        self, encoded: Tensor, params: Tensor, outputs: Tensor | None, record: Tensor | None
    ) -> None:
        dtype, records = None if outputs is None else outputs.dtype, record is not None
        schedule = self._schedule(
            (dtype, records), lambda layers: layers.forward(dtype, records), self.chunk
        )
        self._run(schedule, encoded, *map(address_of, (params, outputs, record)))

    def _backward(
        self,
        encoded: Tensor,
        params: Tensor,
        upstream: Tensor,
        record: Tensor | None,
        dL_dencoded: Tensor | None,
        dL_dparams: Tensor | None,
        chunk_index: int,
    ) -> None:
        if record is None:
            record = self._new_record(encoded)
            self._forward(encoded, params, None, record)
        dtype, wanted = upstream.dtype, (dL_dencoded is not None, dL_dparams is not None)
        schedule = self._schedule(
            (dtype, wanted), lambda layers: layers.backward(dtype, wanted), self.chunk
        )
        tensors = params, upstream, record, dL_dencoded, dL_dparams
        self._run(schedule, encoded, *map(address_of, tensors), chunk_index)

    def _schedule(
        self, key: object, planner: Callable[[Layers], list[Launch]], chunk: int
    ) -> Schedule:
        """Without a `chunk`, it takes the largest that fits."""
        if key not in self._schedules:
            tf32 = self._tf32
            self._schedules[key] = Schedule(
                self.spec, self.dtype, self.gpu, lambda work: planner(Layers(work, tf32)), chunk
            )
        return self._schedules[key]

    def _run(self, schedule: Schedule, encoded: Tensor, *values: int) -> None:
        n = encoded.shape[0]
        ready = schedule[n]
        self.gpu.run_with_scratch(ready.plan, ready.scratch_bytes, encoded.data_ptr(), n, *values)

    def _tables(self, params: Tensor) -> Tensor:
        return as_dense(params.detach()[self.spec.n_network_params :])

    def _chunks(self, x: Tensor) -> list[slice]:
        return [slice(first, first + self.chunk) for first in range(0, x.shape[0], self.chunk)]

    def _n_kept_records(self, x: Tensor) -> int:
        n_chunks = ceil_div(x.shape[0], self.chunk)
        return n_chunks if n_chunks * self._record_bytes(self.chunk) <= MAX_KEPT_BYTES else 0

    def _new_record(self, encoded: Tensor) -> Tensor:
        return encoded.new_empty(self._record_bytes(encoded.shape[0]), dtype=torch.uint8)

    def _record_bytes(self, n_samples: int) -> int:
        capacity = capacity_for(n_samples)
        if capacity not in self._record_sizes:
            work = Workspace(self.spec, self.dtype, self.gpu.limits, capacity)
            self._record_sizes[capacity] = Layers(work, self._tf32).record_bytes
        return self._record_sizes[capacity]


def _row_address(tensor: Tensor | None, row: int) -> int:
    return 0 if tensor is None else tensor[row].data_ptr()
