"""A copy of a model in ordinary layers, without padding."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace

import torch
from torch import Tensor, nn

from fusefield.plain.layers import PlainEncoding, SkipNetwork, activation_layer
from fusefield.reference.network import split_layers
from fusefield.specs.columns import constants_of
from fusefield.specs.encoding import Identity, Leaf, map_leaves
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import NetworkSpec


def to_torch(spec: ModelSpec, params: Tensor) -> nn.Module:
    params = params.detach().to(torch.promote_types(params.dtype, torch.float32))
    weights, tables = params.split([spec.n_network_params, spec.n_params - spec.n_network_params])
    padding = constants_of(spec.encoding) if spec.network else {}
    columns = [i for i in range(spec.encoding.width) if i not in padding]
    tree = map_leaves(spec.encoding, _without_chance)
    encoding = PlainEncoding(tree, spec.n_inputs, tables.clone(), columns)
    if not spec.network:
        return encoding
    network = _network(spec.network, weights, padding)
    if tree.leaves == (Identity(1.0, 0.0, inputs=tuple(range(spec.n_inputs))),):
        return network
    return nn.Sequential(OrderedDict(encoding=encoding, network=network))


def _without_chance(leaf: Leaf) -> Leaf:
    """Stochastic interpolation changes no value, and only speeds up kernels' gradients."""
    return replace(leaf, stochastic_interpolation=False) if isinstance(leaf, Grid) else leaf


def _network(spec: NetworkSpec, params: Tensor, padding: dict[int, float]) -> nn.Module:
    layers: list[nn.Module] = []
    for i, (matrix, biases) in enumerate(split_layers(spec, params)):
        is_last = i == spec.n_hidden_layers
        n_rows = spec.n_outputs if is_last else spec.n_neurons
        starts = [0] * (i == 0) + [matrix.shape[1] - spec.n_inputs] * (i in spec.skip_connections)
        constants = {start + j: value for start in starts for j, value in padding.items()}
        layers.append(
            _linear(matrix[:n_rows], None if biases is None else biases[:n_rows], constants)
        )
        name = spec.output_activation if is_last else spec.activation
        if name != "None":
            layers.append(activation_layer(name, spec.gain_of(name)))
    if spec.skip_connections:
        return SkipNetwork(layers, spec.skip_connections)
    return nn.Sequential(*layers)


def _linear(matrix: Tensor, biases: Tensor | None, constants: dict[int, float]) -> nn.Linear:
    """The weights of constant inputs become part of the biases."""
    if any(constants.values()):
        folded = (matrix[:, list(constants)] * matrix.new_tensor(list(constants.values()))).sum(1)
        biases = folded if biases is None else biases + folded
    weight = matrix[:, [i for i in range(matrix.shape[1]) if i not in constants]]
    # On the meta device, initialising draws nothing from PyTorch's generator.
    linear = nn.Linear(weight.shape[1], weight.shape[0], biases is not None, device="meta")
    linear.weight = nn.Parameter(weight.contiguous())
    if biases is not None:
        linear.bias = nn.Parameter(biases.clone())
    return linear
