"""Makes an operation that is no model, such as a loss, from its reference and its kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.autodiff.higher_order import Gradients
from fusefield.backend import Implementations, choose
from fusefield.base.tensors import is_batched
from fusefield.base.torch_internals import is_dynamo_compiling, is_exporting
from fusefield.base.tracing import HAS_OPERATORS, is_transforming, needs_plain_operations


def define_operator(
    name: str,
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., Gradients] | None = None,
) -> None:
    # No `Library` of our own: it would record this file's path, and refuse one that is not UTF-8.
    qualified = f"fusefield::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, shapes)
    if differentiate:
        torch.library.register_autograd(qualified, differentiate, setup_context=save)


class Operation:
    """A function of tensors and plain settings, in autograd and under torch.compile.

    Each implementation returns the result and then what the backward pass needs, all contiguous.
    The first argument's device and dtype choose among them. The reference is differentiable: it
    also serves higher derivatives, torch.func and exported programs, and gives the shapes,
    unless `shapes` does so sooner.

    `gradients(upstream, kept, *arguments)` returns those of the first `n_differentiable`
    arguments. A call that needs any other goes to the reference.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        implementations: Implementations,
        gradients: Callable[..., Sequence[Tensor | None]] = lambda *_: (),
        n_differentiable: int = 0,
        shapes: Callable[..., Any] | None = None,
    ) -> None:
        self._implementations, self._gradients = implementations, gradients
        self._n_differentiable = n_differentiable
        if HAS_OPERATORS:
            derivatives = (self._save, self._differentiate) if n_differentiable else ()
            shapes = shapes or implementations.reference
            define_operator(name, schema, self.run, shapes, *derivatives)
            self._operator = getattr(torch.ops.fusefield, name).default

    def __call__(self, *arguments: Any) -> Tensor:
        others = arguments[self._n_differentiable :]
        result: Tensor
        if is_transforming() or any(
            isinstance(each, Tensor) and each.requires_grad for each in others
        ):
            result = self._implementations.reference(*arguments)[0]
        elif HAS_OPERATORS and is_dynamo_compiling() and not is_exporting():
            result = self._operator(*arguments)[0]
        elif needs_plain_operations() or is_batched(arguments[0]):
            result = self._implementations.reference(*arguments)[0]
        else:
            result = _Eager.apply(self, *arguments)  # type: ignore[no-untyped-call]
        return result

    def run(self, *arguments: Any) -> Any:
        """The result and what is kept, outside autograd."""
        first = arguments[0]
        if not first.numel():
            return self._implementations.reference(*arguments)
        return choose(self._implementations, first.device, first.dtype)(*arguments)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.settings = [None if isinstance(each, Tensor) else each for each in inputs]
        tensors = [each if isinstance(each, Tensor) else None for each in inputs]
        ctx.save_for_backward(*tensors, *output[1:])

    def _differentiate(self, ctx: Any, upstream: Tensor, *of_kept: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        pairs = zip(saved, ctx.settings, strict=False)
        arguments = [setting if tensor is None else tensor for tensor, setting in pairs]
        kept = saved[len(arguments) :]
        if torch.is_grad_enabled():  # a second derivative may follow
            kept = self._implementations.reference(*arguments)[1:]
        found = self._gradients(upstream, kept, *arguments)
        return *found, *[None] * (len(arguments) - len(found))


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *arguments: Any) -> Any:
        ctx.operation, results = operation, operation.run(*arguments)
        operation._save(ctx, arguments, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        return None, *ctx.operation._differentiate(ctx, upstream)
