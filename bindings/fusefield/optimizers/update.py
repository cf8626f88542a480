"""One of an optimizer's operations on every back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
