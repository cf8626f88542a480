"""Weights that make a network's output 0 the signed distance to a sphere.

The mean of |d . x| over evenly spread directions d is a fixed multiple of |x|. Each direction takes
two rectifiers of the first layer, the other hidden layers pass them on, and the last one sums them.
Random directions and layers, as in the usual geometric initialisation, need far wider networks.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fusefield.reference.network import split_layers
from fusefield.specs.columns import Feature, columns_of
from fusefield.specs.encoding import Composite, EncodingSpec
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import NetworkSpec
from fusefield.specs.sphere import Sphere, plan_sphere

Array = NDArray[np.float64]

_MAX_REPELLED = 128  # more directions are turned copies of this many
_N_REPELLING_STEPS = 150


def reshape_into_sphere(params: Tensor, spec: ModelSpec, seed: int) -> None:
    """Of the usual initial values in `params`, keeps those that do not disturb the sphere."""
    network = spec.network
    assert network
    sphere = plan_sphere(spec.n_inputs, spec.encoding, network)
    random = np.random.RandomState(divmod(seed % 2**64, 2**32))  # whose stream never changes
    slopes, offsets, readout, level = _design(network, sphere, random)
    layers = split_layers(network, params[: spec.n_network_params])
    matrices = [matrix.numpy() for matrix, _ in layers]

    # Empty tables behind random weights add nothing, yet learn from the first step on.
    for grid in _unmultiplied_grids(spec.encoding):
        params[spec.n_network_params + grid.levels[0].first_param :][: grid.n_params] = 0
    is_feature = np.array([isinstance(column, Feature) for column in columns_of(spec.encoding)])
    matrices[0][:, : network.n_inputs] *= is_feature
    for i in network.skip_connections:
        matrices[i][:, -network.n_inputs :] *= is_feature

    for axis, slope in zip(sphere.axes, slopes.T, strict=True):
        matrices[0][:, axis.column] = slope / axis.scale
        offsets = offsets - slope * axis.centre / axis.scale
    for matrix in matrices[1:-1]:
        matrix[:, : network.n_neurons] = 0
        np.fill_diagonal(matrix, 1)
    matrices[-1][:, : network.n_neurons] /= max(sphere.least_gain, 1)
    matrices[-1][0, : network.n_neurons] = readout

    first_biases, last_biases = layers[0][1], layers[-1][1]
    if first_biases is not None and last_biases is not None:
        first_biases.numpy()[:] = offsets
        last_biases[0] = level
    else:
        assert sphere.constant
        column, value = sphere.constant
        offsets[-1] = 1  # the last neuron carries a constant to the output
        matrices[0][:, column] = offsets / value
        matrices[-1][0, network.n_neurons - 1] = level / _through_layers(network, offsets)[-1]


def _design(
    network: NetworkSpec, sphere: Sphere, random: np.random.RandomState
) -> tuple[Array, Array, Array, float]:
    """The first layer's weights and biases about the centre, and the last layer's for output 0."""
    n_dims, n_neurons = len(sphere.axes), network.n_neurons
    directions = _spread_directions((n_neurons - (not network.bias)) // 2, n_dims, random)
    n_used = 2 * len(directions)
    mean_cosine = math.exp(math.lgamma(n_dims / 2) - math.lgamma((n_dims + 1) / 2)) / math.pi**0.5
    share = 2 / (n_used * mean_cosine)
    if network.activation == "LeakyReLU":
        share /= 1 - 0.01**network.n_hidden_layers
    # Unequal gains keep neurons of one direction from staying twins.
    gains = max(math.sqrt(share), sphere.least_gain) * random.uniform(0.8, 1.25, n_neurons)

    slopes = _unit_vectors(n_neurons, n_dims, random)  # spare neurons start without a say
    slopes[:n_used] = np.concatenate((directions, -directions))
    slopes *= gains[:, None]
    if not network.bias:
        slopes[-1] = 0
    readout = share / gains * (np.arange(n_neurons) < n_used)
    offsets = np.zeros(n_neurons)
    if network.activation == "Softplus":  # k of them in a row bend at log(k) / beta
        offsets += math.log(network.n_hidden_layers) / network.softplus_beta

    surface = sphere.radius * _unit_vectors(256, n_dims, random)
    level = -np.mean(_through_layers(network, surface @ slopes.T + offsets) @ readout)
    return slopes, offsets, readout, float(level)


def _through_layers(network: NetworkSpec, sums: Array) -> Array:
    """What becomes of the first layer's sums, where every later hidden matrix is the identity."""
    depth, beta = network.n_hidden_layers, network.softplus_beta
    if network.activation == "Softplus":
        return np.asarray(np.logaddexp(math.log(depth), beta * sums) / beta)
    return np.maximum(sums, sums * 0.01**depth * (network.activation == "LeakyReLU"))


def _spread_directions(count: int, n_dims: int, random: np.random.RandomState) -> Array:
    """At most `count` unit vectors that, with their opposites, cover the sphere evenly."""
    if n_dims > _MAX_REPELLED // 4:
        group = np.eye(n_dims)
    else:
        n_groups = -(-count // _MAX_REPELLED)
        group = _repelled(_unit_vectors(count // n_groups, n_dims, random))
    return np.concatenate([group @ _rotation(n_dims, random) for _ in range(count // len(group))])


def _repelled(directions: Array) -> Array:
    """Descends on the variance of the sum of |d . x| over unit vectors x."""
    count, n_dims = directions.shape
    velocity = np.zeros_like(directions)
    for _ in range(_N_REPELLING_STEPS):
        push = np.arcsin(np.clip(directions @ directions.T, -1, 1)) @ directions
        push -= directions * np.sum(push * directions, axis=1, keepdims=True)
        velocity = 0.95 * velocity - push * (0.5 * n_dims / count)
        directions = directions + velocity
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return directions


def _rotation(n_dims: int, random: np.random.RandomState) -> Array:
    return np.asarray(np.linalg.qr(random.standard_normal((n_dims, n_dims)))[0])


def _unit_vectors(count: int, n_dims: int, random: np.random.RandomState) -> Array:
    vectors = random.standard_normal((count, n_dims))
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _unmultiplied_grids(node: EncodingSpec) -> list[Grid]:
    """Factors that are all zero would never get a gradient."""
    if not isinstance(node, Composite):
        return [leaf for leaf in node.leaves if isinstance(leaf, Grid)]
    if node.reduction == "Product" and len(node.children) > 1:
        return []
    return [grid for child in node.children for grid in _unmultiplied_grids(child)]
