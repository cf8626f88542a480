"""The kernels as autograd functions.

Kernels serve gradients, and the gradients of an input gradient. The reference serves all beyond.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage

from fusefield.kernels import Kernels, SecondOrder
from fusefield.reference.derivatives import differentiate_gradients
from fusefield.reference.model import draw_seed
from fusefield.tensors import as_dense

_Gradients = tuple[Tensor | None, ...]


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, params: Tensor, kernels: Kernels, output_dtype: torch.dtype
    ) -> Tensor:
        outputs, kept = kernels.forward(x, params, output_dtype, ctx.needs_input_grad[0])
        ctx.save_for_backward(x, params, *kept)
        ctx.call = kernels, output_dtype, draw_seed(kernels.spec)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        kernels, output_dtype, seed = ctx.call
        x, params, *kept = ctx.saved_tensors
        wanted = _wanted_of_first_order(ctx, params)
        if not _has_storage(upstream):  # many at once, from `is_grads_batched` or `vmap`
            tensors, weights = (x, params, x[:0].detach()), (upstream, None, None)
            spec, dtype, wanted = kernels.spec, kernels.dtype, (*wanted, False)
            return *differentiate_gradients(spec, dtype, seed, tensors, weights, wanted), None
        upstream = as_dense(upstream, output_dtype)
        return *_first_order(kernels, x, params, upstream, kept, wanted, seed), None, None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        kernels: Kernels,
        kept: list[Tensor],
        wanted: tuple[bool, bool],
        seed: int,
    ) -> tuple[Tensor | None, Tensor | None]:
        ctx.save_for_backward(x, params, upstream, *kept)
        ctx.set_materialize_grads(False)
        ctx.call = kernels, seed
        return kernels.backward(x, params, upstream, kept, wanted, seed)

    @staticmethod
    def backward(ctx: Any, of_inputs: Tensor | None, of_params: Tensor | None) -> _Gradients:
        return *_higher_order(ctx, None, of_inputs, of_params), None, None, None, None


class _ValueAndGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, params: Tensor, upstream: Tensor, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        outputs, dL_dx, kept = kernels.value_and_gradient(x, params, upstream)
        ctx.save_for_backward(x, params, upstream, *kept)
        ctx.set_materialize_grads(False)
        ctx.call = kernels, draw_seed(kernels.spec)
        return outputs, dL_dx

    @staticmethod
    def backward(ctx: Any, of_outputs: Tensor | None, of_inputs: Tensor | None) -> _Gradients:
        return *_higher_order(ctx, of_outputs, of_inputs, None), None


differentiable_forward: Callable[[Tensor, Tensor, Kernels, torch.dtype], Tensor] = _Forward.apply
differentiable_value_and_gradient: Callable[
    [Tensor, Tensor, Tensor, Kernels], tuple[Tensor, Tensor]
] = _ValueAndGradient.apply


def _first_order(
    kernels: Kernels,
    x: Tensor,
    params: Tensor,
    upstream: Tensor,
    kept: Sequence[Tensor],
    wanted: Any,
    seed: int,
) -> _Gradients:
    if not (wanted[0] or wanted[1]):
        return None, None
    if not torch.is_grad_enabled():
        return kernels.backward(x, params, upstream, kept, wanted, seed)
    gradients: _Gradients = _Backward.apply(x, params, upstream, kernels, kept, wanted, seed)  # type: ignore[no-untyped-call]
    return gradients


def _higher_order(
    ctx: Any, of_outputs: Tensor | None, of_inputs: Tensor | None, of_params: Tensor | None
) -> _Gradients:
    """From the gradients of outputs, dL_dx and dL_dparams to those of x, params and upstream."""
    kernels, seed = ctx.call
    x, params, upstream, *kept = ctx.saved_tensors
    wanted = tuple(_is_awaited(node) is not False for node, _ in ctx.next_functions[:3])
    given = [each for each in (of_outputs, of_inputs, of_params) if each is not None]
    if not (any(wanted) and given):
        return None, None, None
    is_batched = not all(map(_has_storage, given))
    if of_outputs is not None and not is_batched:
        of_outputs = as_dense(of_outputs, upstream.dtype)
        if of_inputs is None:
            return *_first_order(kernels, x, params, of_outputs, kept, wanted[:2], seed), None
    if is_batched or of_inputs is None or of_params is not None or torch.is_grad_enabled():
        tensors, weights = (x, params, upstream), (of_outputs, of_inputs, of_params)
        return differentiate_gradients(kernels.spec, kernels.dtype, seed, tensors, weights, wanted)
    scalar = SecondOrder(upstream, as_dense(of_inputs), of_outputs)
    gradients: _Gradients = kernels.second_order(x, params, scalar, kept, wanted, seed)
    return gradients


def _wanted_of_first_order(ctx: Any, params: Tensor) -> tuple[bool, ...]:
    """Which of the gradients of x and params this very backward pass will use, or cheaply more."""
    required: tuple[bool, ...] = ctx.needs_input_grad[:2]
    if not (required[0] and required[1] and params.numel()):
        return required
    (of_x, _), (of_params, _) = ctx.next_functions[:2]
    awaits_params = _is_awaited(of_params)
    return not awaits_params or _is_awaited(of_x) is not False, awaits_params is not False


def _is_awaited(node: Any) -> bool | None:
    """None is a slow yes: PyTorch raises for a leaf that `autograd.grad` was asked about."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return None
