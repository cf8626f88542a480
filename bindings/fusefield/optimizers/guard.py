"""Decides on the device whether a step is taken, and counts those that are not."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fusefield import backend
from fusefield.cuda import optimizer as kernels
from fusefield.cuda.device import Device, Plan
from fusefield.specs.param_layout import ParamLayout


class Guard:
    """`status` is [whether the last step was finite, how many were not]."""

    def __init__(self, device: torch.device, n_skipped: int = 0) -> None:
        self.status = torch.tensor([1, n_skipped], dtype=torch.int64, device=device)
        self.enabled = self.status.view(torch.int32)[0]  # the same flag, as rules take it
        self._found = torch.zeros((), dtype=torch.int32, device=device)
        self._plans: dict[tuple[Device, int, int], Plan] = {}

    @property
    def n_skipped(self) -> int:
        return int(self.status[1])

    def check(self, loss: Tensor, gradient: Tensor) -> None:
        """Updates `status` for a float32 loss and a contiguous float32 gradient on its device."""
        gpu = backend.kernel_device(gradient.device)
        if gpu is None:
            # A sum is the quickest look, but can overflow where its terms do not.
            is_finite = math.isfinite(loss.item()) and (
                math.isfinite(gradient.sum().item()) or bool(gradient.isfinite().all())
            )
            self.enabled.fill_(is_finite)
            if not is_finite:
                self.status[1] += 1
            return
        address, n_params = gradient.data_ptr(), gradient.shape[0]
        width = 1 if address % 16 else 4
        plan = self._plans.get((gpu, n_params, width))
        if plan is None:
            work = kernels.Work(ParamLayout(n_params, ()), gpu.limits, width, n_tensors=4)
            plan = self._plans[gpu, n_params, width] = gpu.plan(kernels.check_finite(work))
        gpu.run(plan, 0, address, loss.data_ptr(), self._found.data_ptr(), self.status.data_ptr())

    def __getstate__(self) -> dict[str, Tensor]:
        return {"status": self.status}

    def __setstate__(self, values: dict[str, Tensor]) -> None:
        status = values["status"]
        Guard.__init__(self, status.device, int(status[1]))
