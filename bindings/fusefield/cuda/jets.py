"""A model with its Jacobian and its Laplacian, in one forward pass of jets. See curve.cuh.

A layer's jets are a float32 matrix with a row for each neuron, in which one channel follows the
other. So one matrix product serves all channels, and one kernel then applies the chain rule.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.base.tensors import in_chunks
from fusefield.cuda.device import Device
from fusefield.cuda.encodings import jets
from fusefield.cuda.launch import CUDA_TYPES, template
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.planning.schedule import Schedules, capacity_for, largest_chunk
from fusefield.cuda.planning.single import launch
from fusefield.cuda.planning.slots import Values
from fusefield.kernels import JetPasses
from fusefield.reference.network import split_layers
from fusefield.specs.model import ModelSpec

MAX_RECORD_BYTES = 2**30  # of a chunk. With several, the backward pass makes each record anew.


class _Layer(NamedTuple):
    blocks: list[tuple[slice, Tensor]]  # columns of its matrix, and the jets that those read
    sums: Tensor
    results: Tensor
    is_last: bool


class JetKernels(JetPasses):
    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, gpu: Device, summed: tuple[int, ...]
    ) -> None:
        self._spec, self._dtype, self._gpu = spec, dtype, gpu
        self._channels = channels = jets.Channels(spec.n_inputs, summed)
        network = spec.network
        widths = [network.n_neurons] * network.n_hidden_layers + [spec.n_outputs] if network else []
        # A record has the features, the encoding, and each layer before and after its activation.
        self._rows = [spec.n_grid_features, spec.encoding.width, *(n for n in widths for _ in "ab")]
        n_fitting = max(MAX_RECORD_BYTES // (4 * channels.count * sum(self._rows)), 64)
        chunk = largest_chunk(spec, dtype, gpu, lambda work: jets.backward(work, channels))
        self._chunk = min(chunk, 1 << n_fitting.bit_length() - 1)
        self._schedules = Schedules(spec, dtype, gpu, self._chunk)

    def forward(self, x: Tensor, params: Tensor) -> tuple[Tensor, list[Tensor]]:
        results = x.new_empty((self._channels.count, len(x), self._spec.n_outputs))
        kept = []
        for first, n, (rows,) in in_chunks(self._chunk, x):
            record = self._record(rows, params)
            outputs = self._by_channel(record[-self._spec.n_outputs :])
            results[:, first : first + n] = outputs[:, :n]
            kept = [record] if n == len(x) else []
            del record, outputs  # or the next chunk's would be a second
        return results, kept

    def backward(
        self, x: Tensor, params: Tensor, upstream: Tensor, kept: Sequence[Tensor]
    ) -> Tensor:
        gradient = torch.empty_like(params)
        gradient[: self._spec.n_network_params if len(x) else None].zero_()
        for first, n, (rows,) in in_chunks(self._chunk, x):
            record = kept[0] if kept else self._record(rows, params)
            deltas = x.new_zeros((self._spec.n_outputs, record.shape[1]))
            self._by_channel(deltas)[:, :n] = upstream[:, first : first + n]
            if self._spec.network:
                deltas = self._back_through_network(record, params, deltas, gradient)
            if self._spec.grids:
                values = Values(
                    rows.data_ptr(),
                    n,
                    params.data_ptr(),
                    kept=record.data_ptr(),
                    first_sample=first,
                    upstream=deltas.data_ptr(),
                    gradient=gradient.data_ptr(),
                )
                self._schedules[jets.backward, self._channels].run(values)
            del record
        return gradient

    def _by_channel(self, rows: Tensor) -> Tensor:
        """A view as [channels, samples, rows]."""
        return rows.view(len(rows), self._channels.count, -1).permute(1, 2, 0)

    def _record(self, x: Tensor, params: Tensor) -> Tensor:
        record = x.new_empty((sum(self._rows), self._channels.count * capacity_for(len(x))))
        encoded = record[self._rows[0] :].data_ptr()
        values = Values(x.data_ptr(), len(x), params.data_ptr(), encoded, record.data_ptr())
        self._schedules[jets.forward, self._channels].run(values)
        for layer, (matrix, biases) in zip(
            self._layers(record), self._weights(params), strict=True
        ):
            for i, (columns, inputs) in enumerate(layer.blocks):
                layer.sums.addmm_(matrix[:, columns], inputs, beta=i)
            self._activate(layer, biases, layer.results, is_backward=False)
        return record

    def _back_through_network(
        self, record: Tensor, params: Tensor, deltas: Tensor, gradient: Tensor
    ) -> Tensor:
        """Adds to `gradient`, and returns that of the encoding's jets if any table needs it."""
        n_encoded = self._spec.encoding.width * bool(self._spec.grids)
        of_encoded = deltas.new_zeros((n_encoded, deltas.shape[1]))
        layers = zip(
            self._layers(record), self._weights(params), self._split(gradient), strict=True
        )
        for i, (layer, (matrix, biases), (of_matrix, of_biases)) in reversed([*enumerate(layers)]):
            self._activate(layer, biases, deltas, is_backward=True)
            if of_biases is not None:
                of_biases.add_(self._by_channel(deltas)[0].sum(0))
            of_inputs = deltas.new_empty(layer.blocks[0][1].shape) if i else of_encoded
            for (columns, inputs), into in zip(layer.blocks, (of_inputs, of_encoded), strict=False):
                of_matrix[:, columns].addmm_(deltas, inputs.T)
                if len(into):
                    into.addmm_(matrix[:, columns].T, deltas, beta=int(into is of_encoded))
            deltas = of_inputs
        return of_encoded

    def _layers(self, record: Tensor) -> Iterator[_Layer]:
        if network := self._spec.network:
            _, encoded, *parts = record.split(self._rows)
            inputs = encoded
            for i, (sums, results) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
                blocks = [(slice(len(inputs)), inputs), (slice(len(inputs), None), encoded)]
                n_blocks = 1 + (i in network.skip_connections)
                yield _Layer(blocks[:n_blocks], sums, results, i == network.n_hidden_layers)
                inputs = results

    def _weights(self, params: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        rounded = params.detach()[: self._spec.n_network_params].to(self._dtype).float()
        pairs = zip(self._split(rounded), self._split(params), strict=True)
        return [(matrix, biases) for (matrix, _), (_, biases) in pairs]

    def _split(self, params: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """Without the rows that pad the outputs."""
        if not (network := self._spec.network):
            return []
        layers = split_layers(network, params.detach()[: network.n_params])
        return [
            (matrix[:n], None if biases is None else biases[:n])
            for (matrix, biases), n in zip(layers, self._rows[2::2], strict=True)
        ]

    def _activate(
        self, layer: _Layer, biases: Tensor | None, results: Tensor, is_backward: bool
    ) -> None:
        network = self._spec.network
        assert network
        name = network.output_activation if layer.is_last else network.activation
        storage = "float" if layer.is_last or is_backward else CUDA_TYPES[self._dtype]
        types = storage, activation_type(network, name), self._channels.type, is_backward
        n_neurons, stride = len(results), results.shape[1] // self._channels.count
        launch(
            self._gpu,
            "jets_activate",
            template("JetsActivate", *types),
            n_neurons * stride,
            sums=layer.sums,
            biases=biases,
            results=results,
            n_neurons=n_neurons,
            stride=stride,
        )
