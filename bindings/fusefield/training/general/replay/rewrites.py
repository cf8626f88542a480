"""Puts operations with the same results into a traced graph, where they serve a replay better."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fusefield.autodiff.operators.passes import evaluator_for, total_variation
from fusefield.base.tensors import check_params

# Of others, such as a division, PyTorch rounds the result with a number and a tensor differently.
_EXACT_WITH_A_TENSOR = operator.mul, operator.add, operator.sub
_LEVELS_AT = {
    "fusefield.evaluate": 3,
    "fusefield.value_and_gradient": 4,
    "fusefield.jets": 3,
    "fusefield.total_variation": 3,
}


def type_of_number(user: fx.Node, number: fx.Node) -> torch.dtype | None:
    """That of the 0-d tensor which can stand for `number` in this operation, if any can."""
    others = [each for each in user.args if each is not number]
    if user.target not in _EXACT_WITH_A_TENSOR or len(others) != 1:
        return None
    value = others[0].meta.get("example_value") if isinstance(others[0], fx.Node) else None
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return None
    return torch.promote_types(value.dtype, torch.float32)


def is_level_count(user: fx.Node, number: fx.Node) -> bool:
    place = _LEVELS_AT.get(str(user.target))
    return place is not None and user.args[place] is number


def rewrite(module: fx.GraphModule, n_fed: int) -> None:
    """The last `n_fed` inputs are numbers, or 0-d tensors of their `type_of_number`."""
    nodes = list(module.graph.nodes)
    inputs = [node for node in nodes if node.op == "placeholder"]
    fed = set(inputs[len(inputs) - n_fed :])
    for node in nodes:
        if not fed.isdisjoint(node.all_input_nodes):
            name = _EXACT_WITH_A_TENSOR.index(node.target)
            node.target, node.args = _with_number, (name, node.args[0] in fed, *node.args)
        elif str(node.target) == "fusefield.evaluate":
            node.target = _evaluate
        elif str(node.target) == "fusefield.total_variation":
            node.target = total_variation  # whose backward pass need not repeat the forward one
        elif node.target in ("cumprod", torch.cumprod) and node.kwargs.keys() <= {"dim"}:
            node.op, node.target = "call_function", _cumprod
    module.recompile()


def _with_number(operation: int, comes_first: bool, left: Any, right: Any) -> Any:
    apply: Callable[[Any, Any], Any] = _EXACT_WITH_A_TENSOR[operation]
    number, tensor = (left, right) if comes_first else (right, left)
    if not isinstance(number, Tensor) or number.dtype is tensor.dtype:
        return apply(left, right)
    return apply(left.to(number.dtype), right.to(number.dtype)).to(tensor.dtype)


def _evaluate(
    x: Tensor,
    params: Tensor,
    model: str,
    active_levels: int,
    dtype: torch.dtype,
    kept_for: str,
    output_dtype: torch.dtype,
    count: Tensor | None = None,
) -> tuple[Tensor, None]:
    """As a module's eager call, which is quicker than the operator, and can be held back."""
    evaluator, _ = evaluator_for(model, active_levels, dtype, params.device)
    check_params(params, evaluator.spec.n_params)
    return evaluator.within(count)(x, params, output_dtype), None


class WithoutWaits(torch.overrides.TorchFunctionMode):
    """Does for code that is not traced what `rewrite` does for a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_cumprod = func in (torch.cumprod, Tensor.cumprod) and kwargs.keys() <= {"dim"}
        return (_cumprod if is_cumprod else func)(*args, **kwargs)


def _cumprod(x: Tensor, dim: int) -> Tensor:
    apply: Callable[..., Tensor] = _Cumprod.apply if x.is_floating_point() else torch.cumprod
    return apply(x, dim)


class _Cumprod(torch.autograd.Function):
    """Volume rendering's usual product. PyTorch's own backward pass waits to look for zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        products = x.cumprod(dim)
        ctx.save_for_backward(x, products)
        ctx.dim = dim
        return products

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (x, products), dim = ctx.saved_tensors, ctx.dim

        def sums_from_each(terms: Tensor) -> Tensor:
            return (terms * upstream).flip(dim).cumsum(dim).flip(dim)

        is_zero = x == 0
        is_first_zero = is_zero & (is_zero.cumsum(dim) == 1)
        at_first_zero = sums_from_each(x.masked_fill(is_first_zero, 1).cumprod(dim))
        elsewhere = sums_from_each(products) / x.masked_fill(is_zero, 1)
        return at_first_zero.where(is_first_zero, elsewhere).to(x.dtype), None
