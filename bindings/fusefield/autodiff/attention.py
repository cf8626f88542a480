"""Attention on tensors [sets, rows, size], in autograd and under torch.compile.

Kernels serve its gradients, and those of the queries' gradient. The reference serves all else, a
chunk of queries at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.autodiff.higher_order import Gradients
from fusefield.autodiff.operation import define_operator
from fusefield.autodiff.row_chunks import RowFunction
from fusefield.backend import kernel_device
from fusefield.base.tensors import as_leaf, is_batched
from fusefield.base.torch_internals import (
    direct_apply,
    is_awaited,
    is_dynamo_compiling,
    is_exporting,
)
from fusefield.base.tracing import HAS_OPERATORS, is_building_a_graph, is_transforming
from fusefield.cuda.attention.float8 import FLOAT8
from fusefield.cuda.attention.kernels import AttentionKernels, serves
from fusefield.cuda.attention.launches import QUERY_PADDING
from fusefield.cuda.launch import ceil_div
from fusefield.reference.attention import attend
from fusefield.reference.rounding import round_to

_SCORES_AT_ONCE = {"cpu": 2**20}
_SCORES_AT_ONCE_ON_A_GPU = 2**25


def attend_to_sets(
    q: Tensor, k: Tensor, v: Tensor, scale: float, top_k: int, storage: torch.dtype
) -> Tensor:
    """`scale` is above zero, and a `top_k` of 0 is all keys. Kernels round to `storage`.

    FP8 has no derivatives and no `top_k`. Where it has no kernel, the dtype of `q` serves.
    """
    arguments = q, k, v, scale, top_k, storage
    results: Tensor
    if HAS_OPERATORS and is_dynamo_compiling() and not (is_exporting() or is_transforming()):
        results = torch.ops.fusefield.attention(*arguments)[0]
    elif is_building_a_graph() or is_transforming():
        with torch.autocast(q.device.type, enabled=False):
            (results,) = _attend_rounded(*arguments)
    else:
        results = _apply_forward(*arguments)[0]
    return results


def _attend_rounded(
    q: Tensor, k: Tensor, v: Tensor, scale: float, top_k: int, storage: torch.dtype
) -> list[Tensor]:
    """Rounds as the kernels do, so that both choose the same keys."""
    if storage is not FLOAT8:
        q, k, v = (round_to(each, storage) for each in (q, k, v))
    return [attend(q, k, v, scale, top_k)]


def _reference(k: Tensor, *settings: Any) -> RowFunction:
    at_once = _SCORES_AT_ONCE.get(k.device.type, _SCORES_AT_ONCE_ON_A_GPU)
    chunk_size = max(1, at_once // max(1, k.shape[0] * k.shape[1]))
    return RowFunction(
        lambda *tensors: _attend_rounded(*tensors, *settings),
        (True, False, False),
        (True,),
        chunk_size,
    )


def _kernels(
    tensors: Sequence[Tensor], kept: Sequence[Tensor], scale: float, storage: torch.dtype
) -> AttentionKernels | None:
    (q, _, v), is_narrow = tensors, storage.itemsize <= 2
    gpu = kernel_device(q.device) if is_narrow else None
    if gpu and serves(gpu, q, v, storage):
        return AttentionKernels(gpu, tensors, scale, storage, *kept)
    return _kernels(tensors, kept, scale, q.dtype) if storage is FLOAT8 else None


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, _: float, top_k: int, *__: Any) -> Any:
    return q.new_empty((*q.shape[:2], v.shape[2])), *_new_kept(q, top_k)


def _new_kept(q: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    n_padded = ceil_div(q.shape[1], QUERY_PADDING) * QUERY_PADDING
    normalisers = q.new_empty((2, q.shape[0], n_padded), dtype=torch.float32)
    return normalisers, q.new_empty((*q.shape[:2], top_k), dtype=torch.int32)


def _backward_shapes(*arguments: Any) -> Any:
    pairs = zip(arguments, arguments[-1], strict=False)
    return tuple(tensor.new_empty(tensor.shape if wants else 0) for tensor, wants in pairs)


def _wanted(ctx: Any, n_inputs: int) -> list[bool]:
    """An eikonal loss first asks for the queries' gradient alone."""
    required = ctx.needs_input_grad[:n_inputs]
    if is_building_a_graph() or not hasattr(ctx, "next_functions"):
        return list(required)
    pairs = zip(required, ctx.next_functions, strict=False)
    return [wants and is_awaited(node) is not False for wants, (node, _) in pairs]


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(
        q: Tensor, k: Tensor, v: Tensor, scale: float, top_k: int, storage: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        normalisers, chosen = _new_kept(q, top_k)
        if kernels := _kernels((q, k, v), (normalisers, chosen), scale, storage):
            return kernels.forward(), normalisers, chosen
        (results,) = _reference(k, scale, top_k, storage).evaluate((q, k, v))
        return results, normalisers.fill_(torch.nan), chosen.zero_()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[:3], *output)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.settings = inputs[3:]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *of_kept: None) -> Gradients:
        q, k, v, results, *kept = ctx.saved_tensors
        if upstream is None:
            return (None,) * 6
        is_traced, wanted = is_building_a_graph(), _wanted(ctx, 3)
        if not is_traced and is_batched(upstream):
            return *_reference(k, *ctx.settings).pulled_back()(q, k, v, upstream), None, None, None
        apply: Any = torch.ops.fusefield.attention_backward if is_traced else _apply_backward
        found = apply(q, k, v, upstream, results.detach(), *kept, *ctx.settings, wanted)
        pairs = zip(found, wanted, strict=True)
        return *(each if wants else None for each, wants in pairs), None, None, None


class _Backward(torch.autograd.Function):
    """An empty tensor stands for a gradient that is not wanted."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        q, k, v, upstream, results, *kept, scale, top_k, storage, wanted = arguments
        found: Sequence[Tensor | None]
        if kernels := _kernels((q, k, v), kept, scale, storage):
            found = kernels.backward(upstream, results, wanted)
        else:
            # An operator runs with autograd shut out. Leaving inference mode lets it back in.
            with torch.inference_mode(False), torch.no_grad():
                tensors = [as_leaf(each) for each in (q, k, v, upstream)]
                found = _reference(k, scale, top_k, storage).pulled_back().evaluate(tensors)
        pairs = zip(found, wanted, strict=True)
        return tuple(
            each if wants and each is not None else q.new_empty(0) for each, wants in pairs
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[:4], *inputs[5:7])
        ctx.set_materialize_grads(False)
        ctx.settings = inputs[7:10]

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> Gradients:
        (q, k, v, upstream, *kept), (scale, _, storage) = ctx.saved_tensors, ctx.settings
        directions, of_keys, of_values = weights
        is_plain = of_keys is of_values is None and not (
            torch.is_grad_enabled() or is_building_a_graph()
        )
        if (
            is_plain
            and directions is not None
            and not is_batched(directions)
            and (kernels := _kernels((q, k, v), kept, scale, storage))
        ):
            return *kernels.second_order(upstream, directions, _wanted(ctx, 4)), *[None] * 7
        pairs = zip(weights, (q, k, v), strict=True)
        given = [torch.zeros_like(like) if each is None else each for each, like in pairs]
        twice = _reference(k, *ctx.settings).pulled_back().pulled_back()
        return *twice(q, k, v, upstream, *given), *[None] * 7


_apply_forward, _apply_backward = direct_apply(_Forward), direct_apply(_Backward)

if HAS_OPERATORS:
    define_operator(
        "attention",
        "(Tensor q, Tensor k, Tensor v, float scale, int top_k, ScalarType storage)"
        " -> (Tensor, Tensor, Tensor)",
        _Forward.forward,
        _forward_shapes,
        _Forward.setup_context,
        _Forward.backward,
    )
    define_operator(
        "attention_backward",
        "(Tensor q, Tensor k, Tensor v, Tensor upstream, Tensor results, Tensor normalisers,"
        " Tensor chosen, float scale, int top_k, ScalarType storage, bool[3] wanted)"
        " -> (Tensor, Tensor, Tensor)",
        _Backward.forward,
        _backward_shapes,
        _Backward.setup_context,
        _Backward.backward,
    )
