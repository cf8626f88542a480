"""Training with encoding, network, loss and optimizer planned together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusefield import optimizers
from fusefield.loss import value_and_gradient
from fusefield.modules import Module
from fusefield.quantization import CANNOT_TRAIN, QuantizedModel
from fusefield.reference.model import draw_seed
from fusefield.runners import FusedStep, Runner
from fusefield.specs.loss import parse_loss
from fusefield.specs.optimizer import parse_optimizer
from fusefield.tensors import as_dense, as_rows


class Trainer:
    """Trains `model.params` in place, and sees what is written there between steps."""

    def __init__(
        self, model: Module, loss_config: Mapping[str, Any], optimizer_config: Mapping[str, Any]
    ) -> None:
        if isinstance(model, QuantizedModel):
            raise TypeError(CANNOT_TRAIN)
        if not isinstance(model, Module):
            raise TypeError(
                f"Trainer takes one Fusefield module, not {type(model).__name__}; for other models"
                " write a loop with fusefield.Loss and fusefield.Optimizer"
            )
        self.model = model
        spec = model._spec
        self._loss = parse_loss(loss_config)
        self._loss.check_width(spec.n_outputs)
        master = as_dense(model.params.detach())
        self._rule = optimizers.create(
            parse_optimizer(optimizer_config), spec.n_params, spec.matrices, master
        )
        self._master: Tensor | None = None
        self._runner: Runner | None = None
        self._kernels: FusedStep | None = None

    @property
    def learning_rate(self) -> float:
        return self._rule.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._rule.learning_rate = rate

    def step(self, inputs: Tensor, targets: Tensor, pdf: Tensor | None = None) -> Tensor:
        """Updates the parameters once. Returns the loss before that, without waiting for the GPU.

        `pdf` is the density that each target was drawn with, in the shape of `targets`.
        """
        params = self.model._current_params()
        runner = self.model._runner_for(params)
        if runner is not self._runner:
            self._follow(runner, params)
        spec, device = runner.spec, params.device
        x = as_rows(inputs, spec.n_inputs, device, "inputs")
        y = as_rows(targets, spec.n_outputs, device, "targets")
        n_samples = x.shape[0]
        if x is not inputs or y is not targets or y.shape[0] != n_samples or pdf is not None:
            pdf = _checked_batch(inputs, targets, pdf)
        if not n_samples:
            return torch.zeros((), dtype=torch.float32, device=device)

        master = as_dense(params)
        if master is not params:
            master = self._with_lost_digits(master, params)
        if self._kernels is None:
            loss = self._step_through_autograd(runner, x, y, pdf, master)
        else:
            loss = self._kernels.step(as_dense(x), as_dense(y), pdf, master, draw_seed(spec))
            # Autograd cannot see a kernel's writes, and must refuse graphs from before them.
            increment_version(master)
        if master is not params:
            params.detach().copy_(master.detach())
        return loss

    def predict(self, inputs: Tensor) -> Tensor:
        """float32 outputs, from the optimizer's averaged weights if it keeps any."""
        params = self.model._current_params()
        runner = self.model._runner_for(params)
        if runner is not self._runner:
            self._follow(runner, params)
        averaged = self._rule.inference_params(params)
        return runner(inputs, params if averaged is None else averaged, torch.float32, False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_runner": None, "_kernels": None}

    def _follow(self, runner: Runner, params: Tensor) -> None:
        """Catches up with a model whose device, precision or back end has changed."""
        if params.device != self._rule.device:
            self._rule.to(params.device)
        self._kernels = runner.fused_step(self._loss, self._rule)
        self._runner = runner

    def _with_lost_digits(self, widened: Tensor, params: Tensor) -> Tensor:
        """Small updates would vanish in half parameters, so the float32 values are remembered."""
        master, kept = widened.detach(), self._master
        if kept is not None and kept.device == params.device and params.itemsize < kept.itemsize:
            master = torch.where(kept.to(params.dtype) == params, kept, master)
        self._master = master
        return master

    def _step_through_autograd(
        self, runner: Runner, x: Tensor, y: Tensor, pdf: Tensor | None, master: Tensor
    ) -> Tensor:
        leaf = master.detach().requires_grad_()
        n_samples = x.shape[0]
        chunk = runner.training_chunk() or n_samples
        losses = []
        for first in range(0, n_samples, chunk):
            rows = slice(first, first + chunk)
            with torch.enable_grad():
                prediction = runner(x.detach()[rows], leaf, torch.float32)
            densities = None if pdf is None else pdf[rows]
            loss, upstream = value_and_gradient(self._loss, prediction.detach(), y[rows], densities)
            if chunk < n_samples:
                share = prediction.shape[0] / n_samples
                loss, upstream = loss * share, upstream * share
            torch.autograd.backward(prediction, upstream)
            losses.append(loss.detach())
        assert leaf.grad is not None
        self._rule.step(master.detach(), leaf.grad)
        return torch.stack(losses).sum() if chunk < n_samples else losses[0]


def _checked_batch(inputs: Tensor, targets: Tensor, pdf: Tensor | None) -> Tensor | None:
    """Returns `pdf` as dense rows."""
    if inputs.shape[:-1] != targets.shape[:-1]:
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)} and targets {tuple(targets.shape)},"
            " but they must agree in all dimensions but the last"
        )
    if pdf is None:
        return None
    rows = as_rows(pdf, targets.shape[-1], targets.device, "pdf")
    if pdf.shape != targets.shape:
        raise ValueError(
            f"pdf has shape {tuple(pdf.shape)}, but targets has {tuple(targets.shape)}"
        )
    return as_dense(rows)
