"""The Trainer's step for a back end that has none of its own, or inputs that need a gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.capture import refuse_capture
from fusefield.fused_step import FusedStep
from fusefield.loss import value_and_gradient
from fusefield.reference.grid import Seed
from fusefield.reference.model import given_seed
from fusefield.runners import Runner
from fusefield.specs.loss import LossSpec
from fusefield.tensors import as_leaf


class AutogradStep(FusedStep):
    def __init__(self, runner: Runner, loss: LossSpec) -> None:
        self._runner = runner
        self._loss = loss

    def loss_and_gradient(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        loss, gradient = self.loss_and_gradients(x.detach(), targets, pdf, params, seed)
        return loss, gradient

    @torch.inference_mode(False)
    def loss_and_gradients(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, ...]:
        """The loss, the gradient of `params`, and that of `x` if it requires one."""
        x, params = as_leaf(x).requires_grad_(x.requires_grad), as_leaf(params).requires_grad_()
        prediction = self._predict(x, params, seed)
        loss, upstream = value_and_gradient(self._loss, prediction.detach(), targets, pdf)
        asked = (params, x) if x.requires_grad else (params,)
        return loss, *(
            each.contiguous() for each in torch.autograd.grad(prediction, asked, upstream)
        )

    def _predict(self, x: Tensor, params: Tensor, seed: Seed) -> Tensor:
        if self._runner.backend == "reference":
            refuse_capture(x.device, "a step on the reference back end", "it waits for the GPU")
        token = given_seed.set(seed)
        try:
            with torch.enable_grad():
                return self._runner(x, params, torch.float32)
        finally:
            given_seed.reset(token)
