"""Takes the backward passes that nothing waits for out of autograd's line.

Those of one module are held back, so that they can end in Adam's update. In a CUDA graph those of
other tables run beside the small kernels of the rest.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.base.capture import is_capturing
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

    def gradient(self, params: Tensor) -> Tensor:
        kernels, x, upstream, kept, seed = self
        _, gradient = kernels.backward(x, params, upstream, kept, (False, True), seed)
        assert gradient is not None
        return gradient


class HeldCalls:
    """While this is in `held_calls`, autograd gets no gradient from the calls that it takes."""

    def __init__(self, params: Tensor | None, others: Collection[Tensor]) -> None:
        self.params, self._others = params, others
        self.calls: list[HeldCall] = []
        # Another stream reads these calls' tensors, which must not be freed before it has.
        self._aside: list[tuple[HeldCall, Tensor, Tensor]] = []

    def take(self, call: HeldCall, params: Tensor) -> bool:
        """For a call whose inputs need no gradient."""
        if params is self.params and 0 < len(call.x) <= call.kernels.max_adam_samples:
            self.calls.append(call)
        elif params in self._others and call.kernels.spec.grids:
            stream = _side_stream(params.device) if is_capturing(params.device) else None
            if stream:
                stream.wait_stream(torch.cuda.current_stream(params.device))
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                self._aside.append((call, params, call.gradient(params)))
        else:
            return False
        return True

    def finish(self) -> None:
        """Adds every gradient to its `grad`, but for those of calls that can end in `apply`."""
        if self._aside and is_capturing(device := self._aside[0][1].device):
            torch.cuda.current_stream(device).wait_stream(_side_stream(device))
        for _, params, gradient in self._aside:
            _add(params, gradient)
        self._aside.clear()
        if self.params is not None and (self.params.grad is not None or not self._are_joinable):
            while self.calls:
                _add(self.params, self.calls.pop(0).gradient(self.params))

    @property
    def _are_joinable(self) -> bool:
        if self.params is None or len({(c.kernels, c.upstream.dtype) for c in self.calls}) != 1:
            return False
        n_calls, n_samples = len(self.calls), sum(len(call.x) for call in self.calls)
        pays = n_calls == 1 or n_samples * _PARAMS_PER_SAMPLE <= n_calls * len(self.params)
        return pays and n_samples <= self.calls[0].kernels.max_adam_samples

    def apply(self, step: AdamStep) -> None:
        assert self.params is not None
        kernels, x, upstream, kept, seed = self.calls[0]
        if len(self.calls) > 1:
            x = torch.cat([call.x for call in self.calls])
            upstream = torch.cat([call.upstream for call in self.calls])
            _, kept = kernels.forward(x, self.params, upstream.dtype, False)
        kernels.backward_with_adam(x, self.params, upstream, kept, seed, step)


def _add(params: Tensor, gradient: Tensor) -> None:
    params.grad = gradient if params.grad is None else params.grad + gradient


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


held_calls: ContextVar[HeldCalls | None] = ContextVar("held_calls", default=None)
