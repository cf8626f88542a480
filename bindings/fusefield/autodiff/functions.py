"""A model's kernels as autograd functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusefield.autodiff.held_calls import HeldCall, held_calls
from fusefield.autodiff.higher_order import Gradients, differentiate_backward_pass
from fusefield.autodiff.shared_passes import Pair
from fusefield.base.tensors import as_dense, is_batched
from fusefield.base.torch_internals import (
    CAN_SHARE_WORK,
    direct_apply,
    is_awaited,
    is_under_torch_func,
)
from fusefield.base.tracing import uncompiled
from fusefield.kernels import Kernels, SecondOrder
from fusefield.reference.grid import Seed
from fusefield.reference.model import draw_seed


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, params: Tensor, kernels: Kernels, output_dtype: torch.dtype
    ) -> Tensor:
        outputs, kept = kernels.forward(x, params, output_dtype, ctx.needs_input_grad[0])
        ctx.save_for_backward(x, params, *kept)
        ctx.call = kernels, draw_seed(kernels.spec, x.device)
        ctx.output_dtype, ctx.pair = output_dtype, None
        return outputs

    @staticmethod
    @uncompiled
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        kernels, seed = ctx.call
        x, params, *kept = ctx.saved_tensors
        if _may_share_work(ctx):
            is_rid, left = ctx.pair.meet(ctx, upstream)
            if is_rid:
                return None, None, None, None
            if left:
                saved, wanted = (x, params, left[0], *kept), (*awaited_inputs(ctx, 2), False)
                return *_higher_order(ctx, saved, wanted, upstream, left[1], None), None
        wanted = _wanted_of_first_order(ctx, x, params)
        if is_batched(upstream):
            tensors, weights = (x, params, x[:0].detach()), (upstream, None, None)
            return *kernels.by_reference(seed, tensors, weights, (*wanted, False)), None
        upstream = as_dense(upstream, ctx.output_dtype)
        held = None if wanted[0] or torch.is_grad_enabled() else held_calls.get()
        if held and held.take(HeldCall(kernels, x, upstream, kept, seed), params):
            return None, None, None, None
        dL_dx, dL_dparams = _first_order(kernels, x, params, upstream, kept, wanted, seed)
        if dL_dx is not None and dL_dx.requires_grad:
            _pair_up(ctx, dL_dx.grad_fn)
        return dL_dx, dL_dparams, None, None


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
        seed: Seed,
    ) -> tuple[Tensor | None, Tensor | None]:
        ctx.save_for_backward(x, params, upstream, *kept)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.pair = (kernels, seed), None
        return kernels.backward(x, params, upstream, kept, wanted, seed)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, of_inputs: Tensor | None, of_params: Tensor | None) -> Gradients:
        saved, wanted, of_outputs = ctx.saved_tensors, awaited_inputs(ctx, 3), None
        if _may_share_work(ctx):
            # The other node has no edge to the upstream gradient.
            can_wait = of_inputs is not None and of_params is None and not wanted[2]
            is_rid, of_outputs = ctx.pair.meet(ctx, (saved[2], of_inputs) if can_wait else None)
            if is_rid:
                return (None,) * 7
        return *_higher_order(ctx, saved, wanted, of_outputs, of_inputs, of_params), *[None] * 4


class _ValueAndGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, params: Tensor, upstream: Tensor, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        outputs, dL_dx, kept = kernels.value_and_gradient(x, params, upstream)
        ctx.save_for_backward(x, params, upstream, *kept)
        ctx.set_materialize_grads(False)
        ctx.call = kernels, draw_seed(kernels.spec, x.device)
        return outputs, dL_dx

    @staticmethod
    @uncompiled
    def backward(ctx: Any, of_outputs: Tensor | None, of_inputs: Tensor | None) -> Gradients:
        saved, wanted = ctx.saved_tensors, awaited_inputs(ctx, 3)
        return *_higher_order(ctx, saved, wanted, of_outputs, of_inputs, None), None


_apply_forward = direct_apply(_Forward)
_apply_backward = direct_apply(_Backward)
_apply_value_and_gradient = direct_apply(_ValueAndGradient)


def differentiable_forward(
    x: Tensor, params: Tensor, kernels: Kernels, output_dtype: torch.dtype
) -> Tensor:
    if kernels.params_went_to_grad and x.requires_grad:
        params = params[...]  # an alias is no leaf; see `is_awaited`
    outputs: Tensor = _apply_forward(x, params, kernels, output_dtype)
    return outputs


def differentiable_value_and_gradient(
    x: Tensor, params: Tensor, upstream: Tensor, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    if kernels.params_went_to_grad and x.requires_grad:
        params = params[...]
    both: tuple[Tensor, Tensor] = _apply_value_and_gradient(x, params, upstream, kernels)
    return both


def _pair_up(forward: Any, backward: Any) -> None:
    """A loss on both outputs and input gradient then takes one pass, as in `value_and_gradient`."""
    is_free = not (forward.pair and forward.pair.is_whole)
    if CAN_SHARE_WORK and is_free and forward.next_functions[:2] == backward.next_functions[:2]:
        forward.pair = backward.pair = Pair(forward, backward)


def _may_share_work(ctx: Any) -> bool:
    """Compiled autograd runs no engine that could be asked, and passes a stand-in for the node."""
    return (
        ctx.pair is not None and not torch.is_grad_enabled() and isinstance(ctx, BackwardCFunction)
    )


def _first_order(
    kernels: Kernels,
    x: Tensor,
    params: Tensor,
    upstream: Tensor,
    kept: Sequence[Tensor],
    wanted: Any,
    seed: Seed,
) -> Gradients:
    if not (wanted[0] or wanted[1]):
        return None, None
    if not torch.is_grad_enabled():
        return kernels.backward(x, params, upstream, kept, wanted, seed)
    apply: Callable[..., Gradients] = _apply_backward
    if is_under_torch_func():
        apply = _Backward.apply
    return apply(x, params, upstream, kernels, kept, wanted, seed)


def _higher_order(
    ctx: Any,
    saved: Sequence[Tensor],
    wanted: Any,
    of_outputs: Tensor | None,
    of_inputs: Tensor | None,
    of_params: Tensor | None,
) -> Gradients:
    kernels, seed = ctx.call
    x, params, upstream, *kept = saved
    weights = of_outputs, of_inputs, of_params

    def first_order(of_outputs: Tensor) -> Gradients:
        of_outputs = as_dense(of_outputs, upstream.dtype)
        return _first_order(kernels, x, params, of_outputs, kept, wanted[:2], seed)

    def second_order(directions: Tensor, of_outputs: Tensor | None) -> Any:
        of_outputs = None if of_outputs is None else as_dense(of_outputs, upstream.dtype)
        scalar = SecondOrder(upstream, as_dense(directions), of_outputs)
        return kernels.second_order(x, params, scalar, kept, wanted, seed)

    def by_reference() -> Gradients:
        # A Laplacian by autograd comes here once for each axis.
        graph = vars(ctx).setdefault("graph", {}) if isinstance(ctx, BackwardCFunction) else None
        found: Gradients = kernels.by_reference(seed, saved[:3], weights, wanted, graph)
        return found

    if any(wanted) and any(each is not None and is_batched(each) for each in weights):
        return by_reference()
    return differentiate_backward_pass(weights, wanted, first_order, second_order, by_reference)


def _wanted_of_first_order(ctx: Any, x: Tensor, params: Tensor) -> tuple[bool, ...]:
    """Which of the gradients of x and params this very backward pass will use, or cheaply more."""
    required: tuple[bool, ...] = ctx.needs_input_grad[:2]
    if not (required[0] and required[1] and params.numel()):
        return required
    (of_x, _), (of_params, _) = ctx.next_functions[:2]
    if not _are_params_awaited(ctx, of_params):
        return True, False
    asking_may_be_slow = ctx.call[0].params_went_to_grad and x.is_leaf
    return asking_may_be_slow or is_awaited(of_x) is not False, True


def awaited_inputs(ctx: Any, n_inputs: int) -> tuple[bool, ...]:
    """Which of x, params and perhaps upstream this very backward pass needs the gradients of."""
    required: tuple[bool, ...] = ctx.needs_input_grad[:n_inputs]
    if sum(required) == 1:  # or the node would not run
        return required
    of_x, of_params, *rest = (node for node, _ in ctx.next_functions[:n_inputs])
    others = _are_params_awaited(ctx, of_params), *(is_awaited(each) is not False for each in rest)
    return required[0] and not (any(others) and is_awaited(of_x) is False), *others


def _are_params_awaited(ctx: Any, node: Any) -> bool:
    answer = is_awaited(node)
    if answer is None:
        ctx.call[0].params_went_to_grad = True
    return answer is not False
