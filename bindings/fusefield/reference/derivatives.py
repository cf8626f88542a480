"""Derivatives of a model's gradients, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.base.tensors import first_rows
from fusefield.reference.forward_mode import evaluate_with_derivatives
from fusefield.reference.grid import Seed
from fusefield.reference.model import evaluate
from fusefield.specs.model import ModelSpec


def differentiate_gradients(
    spec: ModelSpec,
    storage: torch.dtype,
    seed: Seed,
    tensors: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    wanted: Sequence[bool],
    count: Tensor | None = None,
    graph: dict[str, Any] | None = None,
) -> tuple[Tensor | None, ...]:
    """The gradients of `tensors`, which are x, params and an upstream gradient, each if `wanted`.

    The scalar is the sum of `weights` times the outputs, dL_dx and dL_dparams. With a `count`, only
    so many rows have outputs. Calls on the same tensors may share a `graph`, which starts empty.
    """
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        graph = graph if keeps_graph and graph is not None else {}
        if not graph:
            x, params, _ = aliases = _independent(tensors)
            outputs = evaluate(spec, first_rows(x, count), params, storage, seed, is_bare=True)
            graph.update(aliases=aliases, outputs=first_rows(outputs, count))
        aliases, outputs = graph["aliases"], graph["outputs"]
        # The weights stay outside the graph, since they may be batched.
        terms = [(outputs, weights[0])]
        for name, tensor, weight in zip(("x", "params"), aliases, weights[1:], strict=False):
            if weight is not None:
                if name not in graph:
                    (graph[name],) = weighted_gradients([(outputs, aliases[2])], [tensor], True)
                terms.append((graph[name], weight))
        asked = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
        found = iter(weighted_gradients(terms, asked, keeps_graph))
    return tuple(next(found) if wants else None for wants in wanted)


def differentiate_jets(
    spec: ModelSpec,
    storage: torch.dtype,
    summed: tuple[int, ...],
    tensors: Sequence[Tensor],
    upstream: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of `tensors`, which are x and params, each if `wanted`."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
        x, params = aliases = _independent(tensors)
        jets = evaluate_with_derivatives(spec, x, params, storage, summed)
        asked = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
        found = iter(torch.autograd.grad(jets, asked, upstream, create_graph=keeps_graph))
    return tuple(next(found) if wants else None for wants in wanted)


def weighted_gradients(
    terms: Sequence[tuple[Tensor, Tensor | None]], tensors: Sequence[Tensor], keeps_graph: bool
) -> Sequence[Tensor]:
    """Of a sum of results times their weights, with zeros for a tensor that has no effect."""
    used = [(each, weight) for each, weight in terms if weight is not None and each.requires_grad]
    if not used:
        return [torch.zeros_like(each, requires_grad=keeps_graph) for each in tensors]
    results, weights = zip(*used, strict=True)
    return torch.autograd.grad(
        results, tensors, weights, create_graph=keeps_graph, materialize_grads=True
    )


def _independent(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Aliases that do not depend on each other, even if one tensor was computed from another."""
    return [
        each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
        for each in tensors
    ]
