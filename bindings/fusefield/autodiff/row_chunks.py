"""A function of many rows, a chunk at a time, that keeps nothing but its arguments for autograd.

Its backward pass is such a function again, so derivatives of every order have that bound.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusefield.base.tensors import is_batched


@dataclass(frozen=True)
class RowFunction:
    """Rows lie along the last axis but one. A result without rows is the sum over all chunks."""

    function: Callable[..., Sequence[Tensor]]
    arguments_have_rows: tuple[bool, ...]
    """The first has."""
    results_have_rows: tuple[bool, ...]
    chunk_size: int

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        if any(map(is_batched, arguments)):  # PyTorch cannot cut or detach those
            return self.function(*arguments)
        results: Sequence[Tensor] = _InChunks.apply(self, *arguments)  # type: ignore[no-untyped-call]
        return results

    def evaluate(self, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
        n_rows, totals = arguments[0].shape[-2], list[Tensor]()
        for start in range(0, max(n_rows, 1), self.chunk_size):
            rows = ..., slice(start, start + self.chunk_size), slice(None)
            pairs = zip(arguments, self.arguments_have_rows, strict=True)
            with torch.autocast(arguments[0].device.type, enabled=False):
                parts = self.function(*(each[rows] if has else each for each, has in pairs))
            for i, (part, has_rows) in enumerate(zip(parts, self.results_have_rows, strict=True)):
                if not start:
                    shape = (*part.shape[:-2], n_rows, part.shape[-1]) if has_rows else part.shape
                    totals.append(part.new_zeros(shape))
                totals[i][rows if has_rows else ...].add_(part)
        return tuple(totals)

    def pulled_back(self) -> RowFunction:
        """From the arguments and the gradients of the results to those of the arguments."""
        n_arguments = len(self.arguments_have_rows)

        def gradients(*tensors: Tensor) -> Sequence[Tensor]:
            if any(map(is_batched, tensors)):
                pull_back = torch.func.vjp(
                    lambda *own: tuple(self.function(*own)), *tensors[:n_arguments]
                )[1]
                return tuple(pull_back(tensors[n_arguments:]))
            keeps_graph = torch.is_grad_enabled()  # as it is within a later pull-back
            with torch.enable_grad():
                own = [
                    each if keeps_graph else each.detach().requires_grad_()
                    for each in tensors[:n_arguments]
                ]
                return torch.autograd.grad(
                    self.function(*own), own, tensors[n_arguments:], create_graph=keeps_graph
                )

        have_rows = self.arguments_have_rows + self.results_have_rows
        return RowFunction(gradients, have_rows, self.arguments_have_rows, self.chunk_size)


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: RowFunction, *arguments: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*arguments)
        return function.evaluate(arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.function.pulled_back()(*ctx.saved_tensors, *upstream)
