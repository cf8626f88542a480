"""Holds back the backward passes of one module, so that they can end in Adam's update."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.kernels import AdamStep, Kernels
from fusefield.reference.grid import Seed

# Joined calls look their features up again, and each separate one writes and adds a whole gradient.
# On an H100, one sample's lookups take about as long as that does for this many parameters.
_PARAMS_PER_SAMPLE = 100


class HeldCall(NamedTuple):
    kernels: Kernels
    x: Tensor
    upstream: Tensor
    kept: Sequence[Tensor]
    seed: Seed


class HeldCalls:
    """While this is in `held_calls`, autograd gets no gradient of `params` from these `calls`."""

    def __init__(self, params: Tensor) -> None:
        self.params = params
        self.calls: list[HeldCall] = []

    def takes(self, kernels: Kernels, x: Tensor, params: Tensor, wanted: Sequence[bool]) -> bool:
        """A call whose inputs need a gradient cannot wait."""
        is_last_in_line = not (wanted[0] or torch.is_grad_enabled())
        return params is self.params and is_last_in_line and 0 < len(x) <= kernels.max_adam_samples

    @property
    def are_joinable(self) -> bool:
        if len({(call.kernels, call.upstream.dtype) for call in self.calls}) != 1:
            return False
        n_calls, n_samples = len(self.calls), sum(len(call.x) for call in self.calls)
        pays = n_calls == 1 or n_samples * _PARAMS_PER_SAMPLE <= n_calls * len(self.params)
        return pays and n_samples <= self.calls[0].kernels.max_adam_samples

    def apply(self, step: AdamStep) -> None:
        """For calls that `are_joinable`."""
        kernels, x, upstream, kept, seed = self.calls[0]
        if len(self.calls) > 1:
            x = torch.cat([call.x for call in self.calls])
            upstream = torch.cat([call.upstream for call in self.calls])
            _, kept = kernels.forward(x, self.params, upstream.dtype, False)
        kernels.backward_with_adam(x, self.params, upstream, kept, seed, step)

    def release(self) -> None:
        """Adds their gradients to `params.grad` after all."""
        params = self.params
        while self.calls:
            kernels, x, upstream, kept, seed = self.calls.pop(0)
            _, gradient = kernels.backward(x, params, upstream, kept, (False, True), seed)
            assert gradient is not None
            params.grad = gradient if params.grad is None else params.grad.add_(gradient)


held_calls: ContextVar[HeldCalls | None] = ContextVar("held_calls", default=None)
