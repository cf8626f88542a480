"""An encoding, perhaps followed by a network: what one module computes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from fusefield.config.json_copy import json_copy
from fusefield.config.section import Section
from fusefield.errors import ConfigError
from fusefield.specs.encoding import Attention, EncodingSpec, Leaf, map_leaves
from fusefield.specs.encoding_parser import parse_encoding
from fusefield.specs.grid import Grid
from fusefield.specs.network import MAX_WIDTH, PADDING, NetworkSpec, parse_network
from fusefield.specs.sphere import plan_sphere

MAX_PARAMS = 2**32 - 1


@dataclass(frozen=True)
class ModelSpec:
    """The parameter vector holds the network's matrices and biases, each grid's levels, and
    then each attention's own parameters.
    """

    n_inputs: int
    encoding: EncodingSpec
    network: NetworkSpec | None
    # Copies of what was parsed, for checkpoints: callers may change their own dicts later.
    encoding_config: Any = field(default=None, compare=False, repr=False)
    network_config: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def n_outputs(self) -> int:
        return self.network.n_outputs if self.network else self.encoding.width

    @cached_property
    def matrices(self) -> tuple[tuple[int, int], ...]:
        return self.network.matrices if self.network else ()

    @cached_property
    def grids(self) -> tuple[Grid, ...]:
        return tuple(leaf for leaf in self.encoding.leaves if isinstance(leaf, Grid))

    @cached_property
    def n_grid_features(self) -> int:
        return self.grids[-1].end_feature if self.grids else 0

    @cached_property
    def is_stochastic(self) -> bool:
        return any(grid.stochastic_interpolation for grid in self.grids)

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        return tuple(leaf for leaf in self.encoding.leaves if isinstance(leaf, Attention))

    @cached_property
    def n_network_params(self) -> int:
        return self.network.n_params if self.network else 0

    @cached_property
    def n_params(self) -> int:
        return self.n_network_params + sum(param_sizes(self.encoding))

    @cached_property
    def n_levels(self) -> int:
        """Of the grid that has the most, as is `n_active_levels`."""
        return max((len(grid.levels) for grid in self.grids), default=0)

    @cached_property
    def n_active_levels(self) -> float:
        """An int, unless it `fades`."""
        counts = (sum(each.fade for each in grid.levels if each.is_active) for grid in self.grids)
        return (float if self.fades else int)(max(counts, default=0))

    @cached_property
    def fades(self) -> bool:
        return any(grid.fades for grid in self.grids)

    def with_all_levels(self, live_count: Tensor | None = None) -> ModelSpec:
        """It still `fades` if this does, as `live_count` may then have a fraction."""
        return self.with_active_levels((float if self.fades else int)(self.n_levels), live_count)

    def with_active_levels(self, n_active: float, live_count: Tensor | None = None) -> ModelSpec:
        def change(leaf: Leaf) -> Leaf:
            return leaf.with_active_levels(n_active, live_count) if isinstance(leaf, Grid) else leaf

        return replace(self, encoding=map_leaves(self.encoding, change))


def param_sizes(encoding: EncodingSpec) -> list[int]:
    """Of each part that has parameters, in storage order."""
    grids = [leaf.n_params for leaf in encoding.leaves if isinstance(leaf, Grid)]
    return grids + [leaf.n_params for leaf in encoding.leaves if isinstance(leaf, Attention)]


def parse_encoding_model(n_input_dims: object, encoding_config: object) -> ModelSpec:
    n_inputs = _dimension("n_input_dims", n_input_dims)
    encoding = parse_encoding(encoding_config, n_inputs, feeds_network=False)
    return _within_limits(
        ModelSpec(n_inputs, encoding, None, json_copy(encoding_config, "encoding"))
    )


def parse_network_model(
    n_input_dims: object, n_output_dims: object, encoding_config: object, network_config: object
) -> ModelSpec:
    n_inputs = _dimension("n_input_dims", n_input_dims)
    n_outputs = _dimension("n_output_dims", n_output_dims)
    encoding = parse_encoding(encoding_config, n_inputs, feeds_network=True)
    encoding = encoding.padded_to_multiple(PADDING)
    network = parse_network(network_config, encoding.width, n_outputs)
    configs = json_copy(encoding_config, "encoding"), json_copy(network_config, "network")
    spec = _within_limits(ModelSpec(n_inputs, encoding, network, *configs))
    if network.init == "sphere":
        plan_sphere(n_inputs, encoding, network)  # for its errors, before anything is allocated
    return spec


def _dimension(name: str, value: object) -> int:
    return Section({name: value}, "module").integer(name, None, 1, MAX_WIDTH)


def _within_limits(spec: ModelSpec) -> ModelSpec:
    if spec.encoding.width > MAX_WIDTH:
        raise ConfigError(f"encoding has {spec.encoding.width} outputs; the limit is {MAX_WIDTH}")
    if spec.n_params > MAX_PARAMS:
        largest = (
            "network.n_neurons or network.n_hidden_layers"
            if 2 * spec.n_network_params > spec.n_params
            else "encoding.n_latents, encoding.n_heads or encoding.head_size"
            if 2 * sum(each.n_params for each in spec.attentions) > spec.n_params
            else "encoding.log2_hashmap_size, encoding.n_levels or encoding.per_level_scale"
        )
        raise ConfigError(
            f"the model has {spec.n_params:,} parameters; the limit is {MAX_PARAMS:,}."
            f" Lower {largest}"
        )
    return spec
