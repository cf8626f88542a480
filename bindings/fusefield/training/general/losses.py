"""What a loss function returns, and what autograd has recorded of it."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusefield.base.nested import map_leaves
from fusefield.base.torch_internals import takes_half_gradient


def loss_in(result: Any) -> Tensor:
    loss = result
    if isinstance(result, Mapping):
        if "loss" not in result:
            raise ValueError(
                f"the loss returned a dict of {reprlib.repr(list(result))}, but needs the key"
                ' "loss" for the scalar to minimise'
            )
        loss = result["loss"]
    elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        loss = result[0]
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"the loss is a {type(loss).__name__}, but must be a scalar tensor, a dict with one"
            ' under "loss", or a scalar tensor and a dict'
        )
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"the loss is {loss.dtype} of shape {tuple(loss.shape)}, but must be a real scalar:"
            " reduce it, for example with .mean()"
        )
    return loss


def detached(result: Any) -> Any:
    return map_leaves(lambda each: each.detach() if isinstance(each, Tensor) else each, result)


def copied(result: Any) -> Any:
    """So that a value that is logged does not change with later steps."""
    return map_leaves(lambda each: each.clone() if isinstance(each, Tensor) else each, result)


class Survey(NamedTuple):
    leaves: list[Tensor]
    has_half_gradients: bool
    hides_leaves: bool  # as reentrant activation checkpointing does


def survey(loss: Tensor) -> Survey:
    if loss.grad_fn is None:
        return Survey([loss] if loss.requires_grad else [], loss.dtype is torch.float16, False)
    nodes: list[Any] = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return Survey(
        [node.variable for node in nodes if hasattr(node, "variable")],
        any(map(takes_half_gradient, nodes)),
        any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes),
    )
