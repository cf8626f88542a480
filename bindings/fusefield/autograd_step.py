"""The Trainer's step for a back end that has none of its own."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.capture import refuse_capture
from fusefield.fused_step import FusedStep
from fusefield.loss import value_and_gradient
from fusefield.reference.model import given_seed
from fusefield.runners import Runner
from fusefield.specs.loss import LossSpec


class AutogradStep(FusedStep):
    def __init__(self, runner: Runner, loss: LossSpec) -> None:
        self._runner = runner
        self._loss = loss

    @torch.inference_mode(False)
    def loss_and_gradient(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: int
    ) -> tuple[Tensor, Tensor]:
        if self._runner.backend == "reference":
            refuse_capture(x.device, "a step on the reference back end", "it waits for the GPU")
        x, leaf = (each.clone() if each.is_inference() else each.detach() for each in (x, params))
        prediction = self._predict(x, leaf.requires_grad_(), seed)
        loss, upstream = value_and_gradient(self._loss, prediction.detach(), targets, pdf)
        return loss, torch.autograd.grad(prediction, leaf, upstream)[0].contiguous()

    def _predict(self, x: Tensor, params: Tensor, seed: int) -> Tensor:
        token = given_seed.set(seed)
        try:
            with torch.enable_grad():
                return self._runner(x, params, torch.float32)
        finally:
            given_seed.reset(token)
