"""A network's second derivatives as launches: its backward pass in dual numbers.

Let z be a layer's sums, h = s(z) its values, and a prime mark the tangent along the encoding's.
Three passes follow the forward one, each with scales of its own:

1. Tangents go forward: z' = W h', and then h' = s'(z) z'.
2. The upstream gradient goes back as always: g = Wᵀ d, and then d = s'(z) g. W gets d h'ᵀ.
3. The gradient of the values goes back: a = s'(z) Wᵀ a + s''(z) z' g. W gets a hᵀ, and biases a.

The first two passes build up the last term. Without it and without a gradient of the outputs, the
third has nothing to do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusefield.cuda.launch import (
    CUDA_TYPES,
    NULL,
    Int64,
    Launch,
    Slot,
    Struct,
    ceil_div,
    template,
)
from fusefield.cuda.layered import between
from fusefield.cuda.layered.between import THREADS, Scaled
from fusefield.cuda.layered.gemm import Epilogue, Rows
from fusefield.cuda.layered.layers import (
    ChainRule,
    Curvatures,
    Gradients,
    Layers,
    chain_of,
    unscale,
)
from fusefield.cuda.layered.slots import SLOTS
from fusefield.cuda.planning.activation import activation_type
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.network import NetworkSpec


class Request(NamedTuple):
    upstream_dtype: torch.dtype
    has_value_upstream: bool
    has_record: bool  # from the forward pass, which lacks curvatures
    wants_encoded: bool  # g in `encoded_gradient`, and Wᵀ a in `encoded_value_gradient`
    wants_params: bool  # added to `gradient`
    wants_upstream: bool  # in `output_tangents`

    def reaches_values(self, network: NetworkSpec) -> bool:
        """Whether there is a third pass."""
        is_bent = has_curvatures(network) or ACTIVATIONS[network.output_activation].is_curved
        return (self.has_value_upstream or is_bent) and (self.wants_encoded or self.wants_params)


def has_curvatures(network: NetworkSpec) -> bool:
    return network.n_hidden_layers > 0 and network.hidden.is_curved


def second_order(layers: Layers, request: Request) -> list[Launch]:
    return layers.weights.ahead_of(_DualPasses(layers, request).launches())


class _DualPasses:
    def __init__(self, layers: Layers, request: Request) -> None:
        self._layers, self._request = layers, request
        self._work, self._network = work, network = layers.work, layers.network
        self._record = layers.record if request.has_record else layers.new_record(work.allocate)
        # For each layer: the scales of its tangents, its joined tangents, and three of its terms.
        n_scales = 5 * len(layers.layers)
        self._start, encoded, self._scales = between.to_scaled(
            work, SLOTS.encoded_tangents, torch.float32, network.n_inputs, n_scales
        )
        self._tangents = [encoded] + [self._new_rows(layers.width) for _ in layers.layers[1:]]
        self._terms = [
            Curvatures(work.allocate(layers.slope_bytes), next(self._scales), _factor(network))
            for _ in range(network.n_hidden_layers * has_curvatures(network))
        ]

    def launches(self) -> list[Launch]:
        layers, request, work = self._layers, self._request, self._work
        launches = self._start
        if not request.has_record:
            launches += layers.fill(self._record, self._terms)
        to_sums, sums = layers.output_sums(self._record)
        reaches_values = request.reaches_values(self._network)
        value_deltas = work.allocate_planes(self._network.n_outputs * reaches_values)
        with work.temporarily():
            launches += to_sums + self._push_tangents(
                sums, value_deltas if reaches_values else NULL
            )
        if request.wants_encoded or request.wants_params:
            with work.temporarily():
                head = layers.head(request.upstream_dtype, sums)
                launches += self._pull_back(*head, of_values=False)
        if reaches_values:
            sizes = self._network.n_outputs, self._network.n_hidden_layers
            head = between.to_scaled(work, value_deltas, torch.float32, *sizes)
            launches += self._pull_back(*head, of_values=True)
        return launches

    def _push_tangents(self, sums: Slot | Int64, value_deltas: Slot | Int64) -> list[Launch]:
        layers, work, network, request = self._layers, self._work, self._network, self._request
        strides = [layers.stride_of(layer) for layer in layers.layers if layer.skip]
        joined = work.allocate(layers.row_bytes(max(strides, default=0)))
        rule, launches = self._rule(adds_terms=False), []
        for i, results in enumerate(self._tangents[1:]):
            join, inputs = self._joined_tangents(i, joined)
            epilogue = rule(i, chain_of(inputs, results))
            launches += join + layers.through(layers.layers[i], inputs.rows, results.rows, epilogue)
        if value_deltas is NULL and not request.wants_upstream:
            return launches

        join, inputs = self._joined_tangents(network.n_hidden_layers, joined)
        tangent_sums = work.allocate_planes(network.n_padded_outputs)
        last = layers.through(layers.layers[-1], inputs.rows, tangent_sums, unscale(inputs.scale))
        activation = activation_type(network, network.output_activation)
        arguments = dict(upstream=SLOTS.upstream, tangent_sums=tangent_sums, sums=sums)
        arguments |= dict(value_upstream=SLOTS.value_upstream, tangents=SLOTS.output_tangents)
        arguments |= dict(deltas=value_deltas, n_samples=SLOTS.n_samples)
        arguments |= dict(n_outputs=network.n_outputs, n_padded_outputs=network.n_padded_outputs)
        kernel = template("TangentHead", CUDA_TYPES[request.upstream_dtype], activation)
        blocks = ceil_div(work.capacity * network.n_outputs, THREADS), 1
        return [*launches, *join, *last, Launch("layer_rows", kernel, blocks, THREADS, arguments)]

    def _joined_tangents(self, index: int, memory: Slot) -> tuple[list[Launch], Scaled]:
        """Those of a layer's inputs, on one scale."""
        layers, layer = self._layers, self._layers.layers[index]
        own, encoded = self._tangents[index], self._tangents[0]
        if not layer.skip:
            return [], own
        joined = Scaled(Rows(memory, layers.stride_of(layer)), next(self._scales))
        end = Scaled(layers.from_column(joined.rows, own.rows.stride), joined.scale)
        return [
            between.copy_rows(self._work, own, own.rows.stride, joined, encoded.scale),
            between.copy_rows(self._work, encoded, encoded.rows.stride, end, own.scale),
        ], joined

    def _pull_back(
        self, head: list[Launch], deltas: Scaled, scales: Iterator[Slot], of_values: bool
    ) -> list[Launch]:
        layers, request = self._layers, self._request
        of_encoded = SLOTS.encoded_value_gradient if of_values else SLOTS.encoded_gradient
        wanted = Gradients(
            of_encoded if request.wants_encoded else None,
            of_weights=request.wants_params,
            of_biases=request.wants_params and of_values,
            adds=Int64(1),
        )
        inputs = layers.own_inputs(self._record) if of_values else self._tangents
        return head + layers.walk_back(deltas, scales, inputs, self._rule(of_values), wanted)

    def _rule(self, adds_terms: bool) -> ChainRule:
        if not self._terms:
            return self._layers.by_slopes(self._record)
        kind = template("DifferentiateTwice", self._work.storage_type, self._network.bias)

        def epilogue(i: int, chain: Struct) -> Epilogue:
            terms = self._terms[i]
            if not adds_terms:
                self._terms[i] = terms._replace(scale=next(self._scales))
            arguments: Struct = dict(
                chain=dict(slopes=self._record.slopes[i], **chain),
                terms=terms.values,
                terms_from=terms.scale,
                terms_to=NULL if adds_terms else self._terms[i].scale,
            )
            return Epilogue(kind, arguments, self._work.dtype)

        return epilogue

    def _new_rows(self, width: int) -> Scaled:
        address = self._work.allocate(self._layers.row_bytes(width))
        return Scaled(Rows(address, width), next(self._scales))


def _factor(network: NetworkSpec) -> float:
    """The power of two that takes the activation's largest curvature to the top of float16."""
    largest = network.hidden.largest_curvature(network.gain_of(network.activation) or 1.0)
    if math.isinf(largest):
        return 1.0
    return math.ldexp(1.0, min(max(15 - math.frexp(largest)[1], -100), 100))
