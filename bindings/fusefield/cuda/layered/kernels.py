"""Runs a model whose network goes layer by layer, behind the encoding's own kernels."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from fusefield.base.tensors import address_of, as_dense, in_chunks
from fusefield.cuda.device import Device
from fusefield.cuda.fused.counted import CountingKernels, counting
from fusefield.cuda.fused.kernels import FusedKernels
from fusefield.cuda.jets import JetKernels
from fusefield.cuda.launch import Launch, ceil_div
from fusefield.cuda.layered.layers import Layers
from fusefield.cuda.layered.slots import Values
from fusefield.cuda.layered.step import LayeredStep
from fusefield.cuda.layered.tangents import Request, has_curvatures, second_order
from fusefield.cuda.planning.schedule import Schedules, capacity_for
from fusefield.cuda.planning.seeds import chunk_seed
from fusefield.cuda.planning.workspace import Workspace
from fusefield.kernels import Kernels, SecondOrder, TrainingStep
from fusefield.reference.grid import Seed
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec
from fusefield.specs.optimizer import AdamSpec

# A backward pass makes the records beyond this anew, which takes a third more time.
MAX_KEPT_BYTES = 4 * 2**30
MAX_CHUNK_BYTES = 850 * 2**20
MAX_TANGENT_BYTES = 256 * 2**20  # of the encoding, in a second derivative
_MAX_CHUNK = 2**18
_MIN_CHUNK = 128


class LayeredKernels(CountingKernels):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device, tf32: bool) -> None:
        self.spec, self.dtype, self._gpu, self._tf32 = spec, dtype, gpu, tf32
        self._encoding = FusedKernels(ModelSpec(spec.n_inputs, spec.encoding, None), dtype, gpu)
        self.jet_passes = cache(partial(JetKernels, spec, dtype, gpu))
        self._record_sizes: dict[int, int] = {}
        self.chunk = self._largest_batch(MAX_CHUNK_BYTES)
        self._schedules = Schedules(spec, dtype, gpu, self.chunk)
        self._without_records = Schedules(spec, dtype, gpu)  # free to choose their own chunks

    def training_step(self, loss: LossSpec, adam: AdamSpec | None) -> TrainingStep:
        # The other half is left to the encoding's backward pass.
        n_bytes = MAX_CHUNK_BYTES // (2 if self.spec.grids else 1)
        return LayeredStep(self, self._gpu, loss, self._largest_batch(n_bytes))

    def _largest_batch(self, n_bytes: int) -> int:
        """The most samples for which all that forward and backward passes hold fits `n_bytes`."""
        # Biases take at most 4% more, which must not halve the chunk.
        assert self.spec.network
        spec, n = replace(self.spec, network=replace(self.spec.network, bias=False)), _MAX_CHUNK
        # Encoded inputs, outputs, the gradients of both, and the grids' features.
        row_bytes = (4 + self.dtype.itemsize) * spec.encoding.width + 8 * spec.n_outputs
        row_bytes += self.dtype.itemsize * spec.n_grid_features
        while n > _MIN_CHUNK:
            work = Workspace(spec, self.dtype, self._gpu.limits, n)
            layers = Layers(work, self._tf32)
            layers.backward(torch.float32, (True, True))
            if work.scratch_bytes + layers.record_bytes + n * row_bytes <= n_bytes:
                break
            n //= 2
        return n

    def infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        outputs = x.new_empty((x.shape[0], self.spec.n_outputs), dtype=output_dtype)
        tables = self._tables(params)
        for first, _, (rows, results) in in_chunks(self.chunk, x, outputs):
            encoded = self._encoding_from(first).infer(rows, tables, self.dtype)
            self._forward(first, encoded, params, results, None)
            del encoded  # or the next chunk's would be a second
        self._clear_beyond_count(outputs)
        return outputs

    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, for_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs; then the encoded inputs, the chunks' records and the encoding's features."""
        outputs = x.new_empty((x.shape[0], self.spec.n_outputs), dtype=output_dtype)
        encoded, features = self._encode(x, params, for_inputs)
        records: list[Tensor] = []
        for first, _, (part, results) in in_chunks(self.chunk, encoded, outputs):
            record = self._new_record(part) if len(records) < self._n_kept_records(x) else None
            self._forward(first, part, params, results, record)
            records += [] if record is None else [record]
        self._clear_beyond_count(outputs)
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
        return self._backward(x, params, upstream, features, wanted, seed)

    def value_and_gradient(
        self, x: Tensor, params: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each chunk goes back as soon as it has gone forward, so none goes forward twice."""
        outputs = torch.empty_like(upstream)
        encoded, features = self._encode(x, params, True)
        parts = encoded.split(self.chunk)[: self._n_kept_records(x)]
        kept = [encoded, *map(self._new_record, parts), *features]
        dL_dx, _ = self._backward(x, params, upstream, kept, (True, False), 0, outputs)
        assert dL_dx is not None
        self._clear_beyond_count(outputs)
        return outputs, dL_dx, kept

    def second_order(
        self,
        x: Tensor,
        params: Tensor,
        scalar: SecondOrder,
        kept: Sequence[Tensor],
        wanted: tuple[bool, bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, ...]:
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
            has_record=n_records * self.chunk >= n_samples and not has_curvatures(network),
            wants_encoded=any(of_encoding),
            wants_params=wanted[1],
            wants_upstream=wanted[2],
        )
        schedules = self._schedules if request.has_record else self._without_records
        schedule = schedules[_plan, self._tf32, second_order, request]
        chunk, tables = min(schedule.chunk, _MAX_CHUNK), self._tables(params)
        has_value_gradient = request.wants_encoded and request.reaches_values(network)

        # The encoding takes many chunks at once, since each call pays for all of its tables.
        n_rows = max(MAX_TANGENT_BYTES // (12 * network.n_inputs) // chunk, 1) * chunk
        for first in range(0, n_samples, n_rows):
            rows, encoding = slice(first, first + n_rows), self._encoding_from(first)
            if n_samples > n_rows:
                features = encoding.forward(x[rows], tables, self.dtype, True)[1]
            differentiate = partial(
                encoding.second_order, x[rows], tables, seed=chunk_seed(seed, first)
            )
            dual = SecondOrder(x.new_empty(encoded[rows].shape), scalar.directions[rows])
            tangents = differentiate(dual, features, (False, False, True))[2]
            assert tangents is not None
            tangents = as_dense(tangents)
            if has_value_gradient:
                dual = dual._replace(value_upstream=torch.empty_like(dual.upstream))
            for row in range(first, min(first + n_rows, n_samples), chunk):
                values = Values(
                    _row_address(encoded, row),
                    min(chunk, n_samples - row),
                    params.data_ptr(),
                    record=address_of(records[row // chunk] if request.has_record else None),
                    upstream=_row_address(scalar.upstream, row),
                    encoded_gradient=_row_address(dual.upstream, row - first),
                    first_sample=row,
                    count=address_of(self.count),
                    gradient=address_of(dL_dparams),
                    encoded_tangents=_row_address(tangents, row - first),
                    value_upstream=_row_address(scalar.value_upstream, row),
                    encoded_value_gradient=_row_address(dual.value_upstream, row - first),
                    output_tangents=_row_address(dL_dupstream, row),
                )
                schedule.run(values)
            if request.wants_encoded:
                dL_drows, dL_dtables, _ = differentiate(dual, features, of_encoding)
                if dL_dx is not None and dL_drows is not None:
                    dL_dx[rows] = dL_drows
                if dL_dparams is not None and dL_dtables is not None:
                    dL_dparams[self.spec.n_network_params :] += dL_dtables
        self._clear_beyond_count(dL_dupstream)
        return dL_dx, dL_dparams, dL_dupstream

    def _backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        features: Sequence[Tensor],
        wanted: tuple[bool, bool],
        seed: Seed,
        outputs: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """With `outputs`, no chunk has gone forward yet."""
        if not x.shape[0]:
            return x.clone() if wanted[0] else None, torch.zeros_like(params) if wanted[1] else None
        n_records = self._n_kept_records(x)
        encoded, records = features[0], features[1 : 1 + n_records]
        wanted_of_encoding = wanted[0], wanted[1] and bool(self.spec.grids)
        dL_dencoded = x.new_empty(encoded.shape) if any(wanted_of_encoding) else None
        dL_dparams = torch.empty_like(params) if wanted[1] else None
        of_network = dL_dencoded is not None, wanted[1]
        schedule = self._schedules[_plan, self._tf32, Layers.backward, upstream.dtype, of_network]
        for first, n, (part, of_outputs, of_part, results) in in_chunks(
            self.chunk, encoded, upstream, dL_dencoded, outputs
        ):
            is_kept = first < n_records * self.chunk
            record = records[first // self.chunk] if is_kept else self._new_record(part)
            if results is not None or not is_kept:
                self._forward(first, part, params, results, record)
            values = Values(
                part.data_ptr(),
                n,
                params.data_ptr(),
                record=record.data_ptr(),
                upstream=of_outputs.data_ptr(),
                encoded_gradient=address_of(of_part),
                first_sample=first,
                count=address_of(self.count),
                gradient=address_of(dL_dparams),
            )
            schedule.run(values)
            del record  # or the next chunk's would be a second
        if dL_dencoded is None:
            return None, dL_dparams
        grid_features = features[1 + n_records :]
        dL_dx, dL_dtables = self._encoding_from(0).backward(
            x, self._tables(params), dL_dencoded, grid_features, wanted_of_encoding, seed
        )
        if dL_dparams is not None and dL_dtables is not None:
            dL_dparams[self.spec.n_network_params :] = dL_dtables
        return dL_dx, dL_dparams

    def _forward(
        self,
        first: int,
        encoded: Tensor,
        params: Tensor,
        outputs: Tensor | None,
        record: Tensor | None,
    ) -> None:
        dtype = None if outputs is None else outputs.dtype
        schedule = self._schedules[_plan, self._tf32, Layers.forward, dtype, record is not None]
        tensors = map(address_of, (params, outputs, record))
        place = dict(first_sample=first, count=address_of(self.count))
        schedule.run(Values(encoded.data_ptr(), encoded.shape[0], *tensors, **place))

    @cached_property
    def _counting(self) -> LayeredKernels:
        twin, model = copy.copy(self), (self.spec, self.dtype, self._gpu)
        twin._schedules = Schedules(*model, self.chunk, counting)
        twin._without_records = Schedules(*model, adapt=counting)
        return twin

    def _encoding_from(self, first: int) -> Kernels:
        """For the rows of the batch from `first` on."""
        if self.count is None:
            return self._encoding
        return self._encoding.within(self.count - first if first else self.count)

    def _encode(self, x: Tensor, params: Tensor, for_inputs: bool) -> tuple[Tensor, list[Tensor]]:
        return self._encoding_from(0).forward(x, self._tables(params), self.dtype, for_inputs)

    def _tables(self, params: Tensor) -> Tensor:
        return as_dense(params.detach()[self.spec.n_network_params :])

    def _n_kept_records(self, x: Tensor) -> int:
        n_chunks = ceil_div(x.shape[0], self.chunk)
        n_kept = min(n_chunks, MAX_KEPT_BYTES // max(self._record_bytes(self.chunk), 1))
        return n_kept if 2 * n_kept >= n_chunks else 0  # fewer would not repay their memory

    def _new_record(self, encoded: Tensor) -> Tensor:
        return encoded.new_empty(self._record_bytes(encoded.shape[0]), dtype=torch.uint8)

    def _record_bytes(self, n_samples: int) -> int:
        capacity = capacity_for(n_samples)
        if capacity not in self._record_sizes:
            work = Workspace(self.spec, self.dtype, self._gpu.limits, capacity)
            self._record_sizes[capacity] = Layers(work, self._tf32).record_bytes
        return self._record_sizes[capacity]


def _plan(
    work: Workspace, tf32: bool, planner: Callable[..., list[Launch]], *arguments: object
) -> list[Launch]:
    return planner(Layers(work, tf32), *arguments)


def _row_address(tensor: Tensor | None, row: int) -> int:
    return 0 if tensor is None else tensor[row].data_ptr()
