"""Derivatives of a model's gradients, to any order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusefield.reference.model import evaluate
from fusefield.specs.model import ModelSpec


def differentiate_gradients(
    spec: ModelSpec,
    storage: torch.dtype,
    seed: int,
    tensors: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of `tensors`, which are x, params and an upstream gradient, each if `wanted`.

    The scalar is the sum of `weights` times the outputs, dL_dx and dL_dparams.
    """
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Aliases make the three independent here, even if upstream was computed from x.
        x, params, upstream = aliases = [
            each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
            for each in tensors
        ]
        outputs = evaluate(spec, x, params, storage, seed)
        terms = [alias[:0].sum().float() for alias in aliases]  # zeros, so that all are reached
        if weights[0] is not None:
            terms.append((outputs * weights[0]).sum())
        for tensor, weight in zip((x, params), weights[1:], strict=True):
            if weight is not None:
                (first,) = torch.autograd.grad(outputs, tensor, upstream.float(), create_graph=True)
                terms.append((first * weight).sum())
        asked = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
        scalar = torch.stack(terms).sum()
        found = iter(torch.autograd.grad(scalar, asked, create_graph=keeps_graph))
    return tuple(next(found) if wants else None for wants in wanted)
