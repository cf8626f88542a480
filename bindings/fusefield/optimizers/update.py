"""One of an optimizer's operations on every back end, and the vectors that it works on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.backend import Implementations
from fusefield.base.capture import refuse_capture
from fusefield.cuda.updates.optimizer import Launches, UpdateKernels
from fusefield.specs.param_layout import ParamLayout

OnHost = Callable[..., None]


def implement(
    spec: object,
    layout: ParamLayout,
    reference: OnHost,
    launches: Launches,
    native: OnHost | None = None,
) -> Implementations:
    """Each takes `enabled`, vectors and state. It returns False if it saw that it is disabled."""

    def unless_disabled(function: OnHost) -> Callable[..., bool]:
        def run(enabled: Tensor | None, vectors: Sequence[Tensor], *state: Tensor) -> bool:
            refuse_capture(state[0].device, "an optimizer on the reference", "it waits for the GPU")
            if enabled is not None and not enabled:
                return False
            with torch.no_grad():
                function(spec, layout, *vectors, *state)
            return True

        return run

    kernels = UpdateKernels(launches, spec, layout)
    return Implementations(unless_disabled(reference), kernels, native and unless_disabled(native))


def refresh_master(master: Tensor, params: Tensor) -> Tensor:
    """`master` keeps the digits of half `params`, so that small updates add up.

    Where it no longer rounds to them, someone has written to `params`, and it follows.
    """
    return torch.where(
        master.to(params.dtype) == params, master, params.to(master.dtype), out=master
    )


def as_vector(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype and tensor.dim() == 1 and tensor.is_contiguous():
        return tensor
    return tensor.to(dtype).contiguous().view(-1)


def in_precision_of(own: Tensor | None, saved: Any) -> Any:
    """State follows a model from float32 to float64 and back."""
    is_real = isinstance(saved, Tensor) and saved.is_floating_point()
    return saved.to(own.dtype) if is_real and own is not None and own.is_floating_point() else saved


@contextlib.contextmanager
def swapped_in(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each parameter holds the vector beside it, for the while."""
    trained: list[tuple[Tensor, Tensor]] = []
    try:
        for param, weights in pairs:
            trained.append((param, param.detach().clone()))
            param.detach().copy_(weights.view(param.shape))
        yield
    finally:
        for param, values in trained:
            param.detach().copy_(values)
