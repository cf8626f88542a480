"""The Trainer's step for a back end that has none of its own, or a batch that needs gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.capture import refuse_capture
from fusefield.fused_step import FusedStep
from fusefield.loss import differentiable_loss, value_and_gradient
from fusefield.reference.grid import Seed
from fusefield.reference.model import given_seed
from fusefield.runners import Runner
from fusefield.specs.loss import LossSpec
from fusefield.tensors import as_leaf


class AutogradStep(FusedStep):
    def __init__(self, runner: Runner, loss: LossSpec) -> None:
        self._runner = runner
        self._loss = loss

    @torch.inference_mode(False)
    def loss_and_gradient(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        leaf = as_leaf(params).requires_grad_()
        prediction = self._predict(as_leaf(x), leaf, seed)
        loss, upstream = value_and_gradient(self._loss, prediction.detach(), targets, pdf)
        return loss, torch.autograd.grad(prediction, leaf, upstream)[0].contiguous()

    def loss_and_all_gradients(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """Also returns each part of the batch that requires a gradient, with that gradient."""
        given = [x, targets] if pdf is None else [x, targets, pdf]
        # Cut loose, because one of them may have been computed from another.
        leaves = [as_leaf(each).requires_grad_(each.requires_grad) for each in given]
        params = as_leaf(params).requires_grad_()
        prediction = self._predict(leaves[0], params, seed)
        loss = differentiable_loss(
            self._loss, prediction, leaves[1], None if pdf is None else leaves[2]
        )
        asked = [params, *(each for each in leaves if each.requires_grad)]
        gradient, *others = torch.autograd.grad(loss, asked, materialize_grads=True)
        tracked = [each for each in given if each.requires_grad]
        return loss.detach(), gradient.contiguous(), list(zip(tracked, others, strict=True))

    def _predict(self, x: Tensor, params: Tensor, seed: Seed) -> Tensor:
        if self._runner.backend == "reference":
            refuse_capture(x.device, "a step on the reference back end", "it waits for the GPU")
        token = given_seed.set(seed)
        try:
            with torch.enable_grad():
                return self._runner(x, params, torch.float32)
        finally:
            given_seed.reset(token)
