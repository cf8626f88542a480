"""The Trainer's step for a back end that has none of its own, or inputs that need a gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.autodiff.evaluator import Evaluator
from fusefield.base.capture import refuse_capture
from fusefield.base.tensors import as_leaf
from fusefield.kernels import Batch, TrainingStep
from fusefield.loss import value_and_gradient
from fusefield.reference.grid import Seed
from fusefield.reference.model import given_seed
from fusefield.specs.loss import LossSpec


class AutogradStep(TrainingStep):
    def __init__(self, evaluator: Evaluator, loss: LossSpec) -> None:
        self._evaluator = evaluator
        self._loss = loss

    def loss_and_gradient(self, batch: Batch, params: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = self.loss_and_gradients(batch._replace(x=batch.x.detach()), params)
        return loss, gradient

    @torch.inference_mode(False)
    def loss_and_gradients(self, batch: Batch, params: Tensor) -> tuple[Tensor, ...]:
        """The loss, the gradient of `params`, and that of `x` if it requires one."""
        x, targets, pdf, seed = batch
        x, params = as_leaf(x).requires_grad_(x.requires_grad), as_leaf(params).requires_grad_()
        prediction = self._predict(x, params, seed)
        loss, upstream = value_and_gradient(self._loss, prediction.detach(), targets, pdf)
        asked = (params, x) if x.requires_grad else (params,)
        return loss, *(
            each.contiguous() for each in torch.autograd.grad(prediction, asked, upstream)
        )

    def _predict(self, x: Tensor, params: Tensor, seed: Seed) -> Tensor:
        if self._evaluator.backend == "reference":
            refuse_capture(x.device, "a step on the reference back end", "it waits for the GPU")
        token = given_seed.set(seed)
        try:
            with torch.enable_grad():
                return self._evaluator(x, params, torch.float32)
        finally:
            given_seed.reset(token)
