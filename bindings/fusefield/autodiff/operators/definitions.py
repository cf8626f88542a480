"""Registers the operators, with their shapes and derivatives.

Exported programs name them, so a schema may only gain arguments with defaults, at its end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.autodiff.higher_order import Gradients, differentiate_backward_pass
from fusefield.autodiff.operation import define_operator
from fusefield.autodiff.operators import passes
from fusefield.reference.derivatives import differentiate_gradients, differentiate_jets
from fusefield.reference.model import draw_seed

_ops = torch.ops.fusefield


def _evaluate_shapes(
    x: Tensor,
    params: Tensor,
    model: str,
    active_levels: int,
    dtype: torch.dtype,
    kept_for: str,
    output_dtype: torch.dtype | None = None,
    count: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    outputs = x.new_empty(
        (x.shape[0], passes.spec_of(model).n_outputs), dtype=output_dtype or dtype
    )
    return outputs, x.new_empty(int(kept_for != "nothing"), dtype=torch.uint8)


def _value_and_gradient_shapes(
    x: Tensor,
    params: Tensor,
    upstream: Tensor,
    model: str,
    active_levels: int,
    kept_for: str,
    dtype: torch.dtype | None = None,
    count: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs, ticket = _evaluate_shapes(x, params, model, active_levels, upstream.dtype, kept_for)
    return outputs, x.new_empty(x.shape), ticket


def _jets_shapes(
    x: Tensor,
    params: Tensor,
    model: str,
    active_levels: int,
    kept_for: str,
    dtype: torch.dtype,
    summed: Sequence[int],
) -> tuple[Tensor, Tensor]:
    outputs, ticket = _evaluate_shapes(x, params, model, active_levels, params.dtype, kept_for)
    return outputs.new_empty((1 + x.shape[1] + (1 if summed else 0), *outputs.shape)), ticket


def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    wanted = next(each for each in arguments if isinstance(each, list | tuple))
    pairs = zip(arguments, wanted, strict=False)
    return tuple(tensor.new_empty(tensor.shape if wants else 0) for tensor, wants in pairs)


def _save(ctx: Any, tensors: Sequence[Tensor | None], *call: Any) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    ctx.call = call  # model, active_levels, kept_for, dtype


def _save_of_evaluate(ctx: Any, inputs: Any, output: Any) -> None:
    x, params, model, active_levels, dtype, kept_for, _, count = inputs
    _save(ctx, (x, params, output[1], count), model, active_levels, kept_for, dtype)


def _save_of_value_and_gradient(ctx: Any, inputs: Any, output: Any) -> None:
    _save(ctx, (*inputs[:3], output[2], inputs[7]), *inputs[3:6], inputs[6] or inputs[2].dtype)


def _save_of_backward(ctx: Any, inputs: Any, output: Any) -> None:
    _save(ctx, (*inputs[:4], inputs[9]), *inputs[4:7], inputs[8] or inputs[2].dtype)
    ctx.computed = inputs[7]


def _save_of_jets(ctx: Any, inputs: Any, output: Any) -> None:
    _save(ctx, (*inputs[:2], output[1]), *inputs[2:6])
    ctx.summed = tuple(inputs[6])


def _save_of_variation(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.call = inputs[-2:]


def _differentiate_variation(ctx: Any, upstream: Tensor) -> Gradients:
    params, draws = ctx.saved_tensors
    return _ops.total_variation_backward(params, upstream, draws, *ctx.call), None, None, None


def _differentiate_variation_backward(ctx: Any, weights: Tensor) -> Gradients:
    """The gradient of a sum of squares is linear and symmetric."""
    params, upstream, draws = ctx.saved_tensors
    turned = _ops.total_variation_backward(weights, torch.ones_like(upstream), draws, *ctx.call)
    return upstream * turned, (params * turned).sum(dtype=upstream.dtype), None, None, None


def _differentiate_jets(ctx: Any, upstream: Tensor | None, _: object) -> Gradients:
    (x, params, ticket), wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
    if upstream is None:
        return (None,) * 7
    if torch.is_grad_enabled():  # a second derivative may follow
        model, active_levels, _, dtype = ctx.call
        spec = passes.evaluator_for(model, int(active_levels), dtype, x.device)[0].spec
        found = differentiate_jets(spec, dtype, ctx.summed, (x, params), upstream, wanted)
    else:
        found = _ops.jets_backward(x, params, upstream, ticket, *ctx.call, wanted, ctx.summed)
    return *_only(found, wanted), *[None] * 5


def _differentiate_evaluate(ctx: Any, of_outputs: Tensor | None, _: object) -> Gradients:
    x, params, ticket, count = ctx.saved_tensors
    return *_first_order(ctx, x, params, of_outputs, ticket, count), *[None] * 6


def _differentiate_value_and_gradient(
    ctx: Any, of_outputs: Tensor | None, of_inputs: Tensor | None, _: object
) -> Gradients:
    return *_higher_order(ctx, of_outputs, of_inputs, None), *[None] * 5


def _differentiate_backward(ctx: Any, *of_gradients: Tensor | None) -> Gradients:
    return *_higher_order(ctx, None, *_only(of_gradients, ctx.computed)), *[None] * 7


def _first_order(
    ctx: Any,
    x: Tensor,
    params: Tensor,
    upstream: Tensor | None,
    ticket: Tensor,
    count: Tensor | None,
) -> Gradients:
    wanted = ctx.needs_input_grad[:2]
    if upstream is None or not any(wanted):
        return None, None
    *call, dtype = ctx.call
    return _only(_ops.backward(x, params, upstream, ticket, *call, wanted, dtype, count), wanted)


def _higher_order(
    ctx: Any, of_outputs: Tensor | None, of_inputs: Tensor | None, of_params: Tensor | None
) -> Gradients:
    (*tensors, ticket, count), (*call, dtype) = ctx.saved_tensors, ctx.call
    weights, wanted = (of_outputs, of_inputs, of_params), ctx.needs_input_grad[:3]

    def first_order(upstream: Tensor) -> Gradients:
        return _first_order(ctx, tensors[0], tensors[1], upstream, ticket, count)

    def second_order(*given: Tensor | None) -> Gradients:
        return _only(
            _ops.second_order(*tensors, *given, ticket, *call, wanted, dtype, count), wanted
        )

    def by_reference() -> Gradients:
        device = tensors[0].device
        spec = passes.evaluator_for(call[0], int(call[1]), dtype, device)[0].spec
        return differentiate_gradients(
            spec, dtype, draw_seed(spec, device), tensors, weights, wanted, count
        )

    return differentiate_backward_pass(weights, wanted, first_order, second_order, by_reference)


def _only(gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
    return tuple(each if wants else None for each, wants in zip(gradients, wanted, strict=True))


define_operator(
    "evaluate",
    "(Tensor x, Tensor params, str model, SymInt active_levels, ScalarType dtype,"
    " str kept_for, ScalarType? output_dtype=None, Tensor? count=None) -> (Tensor, Tensor)",
    passes.evaluate,
    _evaluate_shapes,
    _save_of_evaluate,
    _differentiate_evaluate,
)
define_operator(
    "value_and_gradient",
    "(Tensor x, Tensor params, Tensor upstream, str model, SymInt active_levels,"
    " str kept_for, ScalarType? dtype=None, Tensor? count=None) -> (Tensor, Tensor, Tensor)",
    passes.value_and_gradient,
    _value_and_gradient_shapes,
    _save_of_value_and_gradient,
    _differentiate_value_and_gradient,
)
define_operator(
    "backward",
    "(Tensor x, Tensor params, Tensor upstream, Tensor ticket, str model,"
    " SymInt active_levels, str kept_for, bool[2] wanted, ScalarType? dtype=None,"
    " Tensor? count=None) -> (Tensor, Tensor)",
    passes.backward,
    _gradient_shapes,
    _save_of_backward,
    _differentiate_backward,
)
define_operator(
    "jets",
    "(Tensor x, Tensor params, str model, SymInt active_levels, str kept_for, ScalarType dtype,"
    " int[] summed) -> (Tensor, Tensor)",
    passes.jets,
    _jets_shapes,
    _save_of_jets,
    _differentiate_jets,
)
define_operator(
    "jets_backward",
    "(Tensor x, Tensor params, Tensor upstream, Tensor ticket, str model, SymInt active_levels,"
    " str kept_for, ScalarType dtype, bool[2] wanted, int[] summed) -> (Tensor, Tensor)",
    passes.jets_backward,
    _gradient_shapes,
)
define_operator(
    "second_order",
    "(Tensor x, Tensor params, Tensor upstream, Tensor directions,"
    " Tensor? value_upstream, Tensor ticket, str model, SymInt active_levels, str kept_for,"
    " bool[3] wanted, ScalarType? dtype=None, Tensor? count=None) -> (Tensor, Tensor, Tensor)",
    passes.second_order,
    _gradient_shapes,
)
define_operator(
    "total_variation",
    "(Tensor params, Tensor draws, str model, SymInt active_levels) -> Tensor",
    passes.total_variation,
    lambda params, *_: params.new_empty((), dtype=torch.promote_types(params.dtype, torch.float32)),
    _save_of_variation,
    _differentiate_variation,
)
define_operator(
    "total_variation_backward",
    "(Tensor params, Tensor upstream, Tensor draws, str model, SymInt active_levels) -> Tensor",
    passes.total_variation_backward,
    lambda params, *_: params.new_empty(params.shape),
    _save_of_variation,
    _differentiate_variation_backward,
)
