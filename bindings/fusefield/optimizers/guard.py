"""Decides on the device whether a step is taken, and counts those that are not."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusefield import backend
from fusefield.base.capture import is_capturing
from fusefield.base.torch_internals import unscale_and_check
from fusefield.cuda.updates import optimizer as kernels
from fusefield.optimizers.update import implement
from fusefield.reference.step_status import N_SKIPPED, N_SKIPPED_IN_A_ROW, choose_factor, judge_step
from fusefield.specs.param_layout import ParamLayout

MAX_SKIPPED_IN_A_ROW = 100
_STEPS_BETWEEN_LOOKS = 16
_NO_PARAMS = ParamLayout(0, ())


class Guard:
    """`status` is that of reference/step_status.py."""

    def __init__(self, device: torch.device, n_skipped: int = 0) -> None:
        self.status = torch.tensor([1, n_skipped, 0], dtype=torch.int64, device=device)
        self.enabled = self.status.view(torch.int32)[0]  # the same flag, as rules take it
        self._found = torch.zeros((), dtype=torch.int32, device=device)
        self._judges: dict[ParamLayout, backend.Implementations] = {}
        self._choose_factor = implement(None, _NO_PARAMS, choose_factor, kernels.choose_factor)
        self._n_unseen_steps = 0
        self._in_a_row = self.status[N_SKIPPED_IN_A_ROW]
        if device.type == "cuda":  # where copies arrive without the host waiting for them
            self._mirror = torch.zeros((), dtype=torch.int64, device="cpu").pin_memory()

    @property
    def n_skipped(self) -> int:
        return int(self.status[N_SKIPPED])

    def start_from(self, n_skipped: int) -> None:
        self.status.copy_(torch.tensor([1, n_skipped, 0], device="cpu"))

    def has_stalled(self) -> bool:
        """Call after each step. It waits for a GPU only once many steps were seen to be skipped."""
        if not self._in_a_row.is_cuda:
            return int(self._in_a_row) >= MAX_SKIPPED_IN_A_ROW
        self._n_unseen_steps += 1
        if self._n_unseen_steps < _STEPS_BETWEEN_LOOKS or is_capturing(self.status.device):
            return False
        if int(self._mirror) < MAX_SKIPPED_IN_A_ROW // 2:
            self._mirror.copy_(self._in_a_row, non_blocking=True)
            self._n_unseen_steps = 0
            return False
        return int(self._mirror.copy_(self._in_a_row)) >= MAX_SKIPPED_IN_A_ROW

    def check(self, loss: Tensor, gradient: Tensor) -> None:
        """Updates `status` for a float32 loss and a contiguous float32 gradient on its device."""
        layout = ParamLayout(gradient.shape[0], ())
        if layout not in self._judges:
            self._judges[layout] = implement(None, layout, judge_step, kernels.judge_step)
        judge = backend.choose(self._judges[layout], gradient.device, gradient.dtype)
        judge(None, [gradient], loss, self._found, self.status)

    def unscale(self, gradients: Sequence[Tensor], factor: Tensor) -> None:
        """Multiplies them by `factor`. If one is not finite, the next decision is to skip."""
        if gradients:
            unscale_and_check(gradients, self._found.view(torch.float32), factor)

    def factor_or_nan(self, loss: Tensor, wanted: Tensor) -> Tensor:
        """In place of `check`, for a pass that decides itself: NaN makes it skip the step."""
        factor = torch.empty_like(wanted)
        choose = backend.choose(self._choose_factor, loss.device, loss.dtype)
        choose(None, (), loss, self._found, wanted, factor)
        return factor

    def __getstate__(self) -> dict[str, Tensor]:
        return {"status": self.status}

    def __setstate__(self, values: dict[str, Tensor]) -> None:
        status = values["status"]
        Guard.__init__(self, status.device, int(status[N_SKIPPED]))
