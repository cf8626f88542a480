"""A model with attention, whose other parts run on their own kernels before and after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from fusefield.autodiff.attention import attend_to_sets
from fusefield.reference.encoding import combine, queries_and_latents
from fusefield.specs.encoding import (
    Attention,
    Composite,
    EncodingSpec,
    Identity,
    Leaf,
    Padded,
    map_leaves,
)
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec


class Stage(Protocol):
    @property
    def spec(self) -> ModelSpec: ...

    @property
    def backend(self) -> str: ...

    def __call__(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor: ...


class Stages:
    def __init__(
        self, spec: ModelSpec, storage: torch.dtype, stage_of: Callable[[ModelSpec], Stage]
    ) -> None:
        self._spec, self._storage = spec, storage
        parts = _without_attention(spec.encoding)
        self._parts = [stage_of(ModelSpec(spec.n_inputs, _on_its_own(p), None)) for p in parts]
        columns = Identity(1.0, 0.0, inputs=tuple(range(spec.encoding.width)))
        self._network = spec.network and stage_of(ModelSpec(columns.width, columns, spec.network))
        self.backend = self._parts[0].backend

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        """Everything between the stages has the dtype of `params`."""
        sizes = [part.spec.n_params for part in self._parts]
        sizes += [each.n_params for each in self._spec.attentions]
        weights, *others = params.split([self._spec.n_network_params, *sizes])
        parts, latents = zip(self._parts, others, strict=False), iter(others[len(self._parts) :])

        def columns_of(node: EncodingSpec) -> Tensor:
            if not _has_attention(node):
                stage, tables = next(parts)
                return stage(x, tables, params.dtype)
            if not isinstance(node, Attention):
                return combine(node, columns_of)
            own = next(latents)
            q, k, v = queries_and_latents(node, columns_of(node.nested), own)
            results = attend_to_sets(q, k, v, node.head_size**-0.5, node.top_k, self._storage)
            return results.transpose(0, 1).flatten(1)

        encoded = columns_of(self._spec.encoding)
        return self._network(encoded, weights, params.dtype) if self._network else encoded


def _has_attention(node: EncodingSpec) -> bool:
    return any(isinstance(leaf, Attention) for leaf in node.leaves)


def _without_attention(node: EncodingSpec) -> Iterator[EncodingSpec]:
    """The largest parts, in order."""
    if not _has_attention(node):
        yield node
    elif isinstance(node, Composite):
        for child in node.children:
            yield from _without_attention(child)
    else:
        assert isinstance(node, Padded | Attention)
        yield from _without_attention(node.leaf if isinstance(node, Padded) else node.nested)


def _on_its_own(node: EncodingSpec) -> EncodingSpec:
    """With parameters and features that are numbered from zero."""
    grids = [leaf for leaf in node.leaves if isinstance(leaf, Grid)]

    def shifted(leaf: Leaf) -> Leaf:
        if not isinstance(leaf, Grid):
            return leaf
        first = grids[0].levels[0]
        return leaf.shifted(-first.first_param, -(first.first_feature // 2 * 2))

    return map_leaves(node, shifted)
