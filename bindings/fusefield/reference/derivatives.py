"""Derivatives of a model's gradients, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.base.tensors import first_rows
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
) -> tuple[Tensor | None, ...]:
    """The gradients of `tensors`, which are x, params and an upstream gradient, each if `wanted`.

    The scalar is the sum of `weights` times the outputs, dL_dx and dL_dparams. With a `count`, only
    so many rows have outputs.
    """
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Aliases make the three independent here, even if upstream was computed from x.
        x, params, upstream = aliases = [
            each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
            for each in tensors
        ]
        outputs = first_rows(evaluate(spec, first_rows(x, count), params, storage, seed), count)
        zero = sum(alias[:0].sum().float() for alias in aliases)  # so that all are reached
        # The weights stay outside the graph, since they may be batched.
        terms: list[tuple[Any, Tensor | None]] = [(zero, None)]
        if weights[0] is not None:
            terms.append((outputs, weights[0]))
        for tensor, weight in zip((x, params), weights[1:], strict=True):
            if weight is not None:
                (first,) = torch.autograd.grad(outputs, tensor, upstream, create_graph=True)
                terms += [(first, weight)] if first.requires_grad else []
        asked = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
        results, upstreams = zip(*terms, strict=True)
        found = iter(torch.autograd.grad(results, asked, upstreams, create_graph=keeps_graph))
    return tuple(next(found) if wants else None for wants in wanted)
