"""The power of two that the loss is multiplied by, so that float16 gradients do not vanish."""

from __future__ import annotations

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

from fusefield import backend
from fusefield.cuda.updates import optimizer as kernels
from fusefield.optimizers.update import implement
from fusefield.reference.loss_scale import LossScaleRule, adapt_loss_scale
from fusefield.specs.param_layout import ParamLayout

_EXPONENTS = range(-14, 81)
_USUAL_EXPONENT = 16  # GradScaler's first
# In bits, how far gradients can grow before they overflow. More room wastes float16's range.
_LEAST_ROOM, _MOST_ROOM = 6, 20


class LossScale:
    """It stays 1 until it is calibrated. `state` is that of reference/loss_scale.py."""

    def __init__(self, state: Tensor | None, device: torch.device) -> None:
        state = torch.tensor([1, 1, 0, 0], device="cpu") if state is None else state
        self.state = state.to(device, torch.float32, copy=True)
        self.is_calibrated = bool(state[2])
        self.value, self.inverse = self.state[0], self.state[1]
        rule, no_params = LossScaleRule(), ParamLayout(0, ())
        self._adapt = implement(rule, no_params, adapt_loss_scale, kernels.adapt_loss_scale)

    def calibrate(self, overflows: Callable[[float], bool]) -> None:
        """Tries scales on one step's gradient. If none gives a finite one, nothing changes."""
        n_safe = bisect.bisect_left(_EXPONENTS, True, key=lambda e: overflows(2.0**e))
        if not n_safe:
            return
        exponent = _USUAL_EXPONENT
        if n_safe < len(_EXPONENTS):  # or the gradients are zero, and tell nothing
            largest = _EXPONENTS[n_safe - 1]
            exponent = min(max(exponent, largest - _MOST_ROOM), largest - _LEAST_ROOM)
        value = 2.0**exponent
        self.state.copy_(self.state.new_tensor([value, 1 / value, value, 0]))
        self.is_calibrated = True

    def adapt(self, loss: Tensor, status: Tensor) -> None:
        if self.is_calibrated:
            adapt = backend.choose(self._adapt, loss.device, loss.dtype)
            adapt(None, (), loss, status, self.state)

    def __getstate__(self) -> dict[str, Tensor]:
        return {"state": self.state}

    def __setstate__(self, values: dict[str, Tensor]) -> None:
        LossScale.__init__(self, values["state"], values["state"].device)
