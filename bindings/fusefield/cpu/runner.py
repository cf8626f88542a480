"""The runner and the training step of the CPU back end."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield._native import CpuTargets
from fusefield.cpu.adam import adam_step
from fusefield.cpu.model import CpuKernels, address
from fusefield.fused_step import FusedStep
from fusefield.optimizers import Adam, Rule
from fusefield.optimizers.status import note_step
from fusefield.reference.grid import Seed
from fusefield.runners import KernelRunner
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec


class CpuStep(FusedStep):
    def __init__(self, kernels: CpuKernels, loss: LossSpec) -> None:
        self._kernels = kernels
        self._loss = loss.otype
        self._gradient: Tensor | None = None  # kept, since fresh pages cost more than filling them
        self.max_adam_samples = kernels.chunk

    def loss_and_gradient(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        if self._gradient is None:
            with torch.inference_mode(False):
                self._gradient = params.new_empty(params.shape)
        loss = 0.0
        for first, batch in self._kernels.batches(x, params, seed):
            wanted = CpuTargets(self._loss, address(targets, first), address(pdf, first), len(x))
            loss += self._kernels.native.find_gradient(batch, wanted, address(self._gradient))
        return x.new_tensor(loss), self._gradient

    def step_with_adam(
        self,
        x: Tensor,
        targets: Tensor,
        pdf: Tensor | None,
        params: Tensor,
        seed: Seed,
        adam: Adam,
        status: Tensor,
    ) -> Tensor:
        ((_, batch),) = self._kernels.batches(x, params, seed)
        wanted = CpuTargets(self._loss, address(targets), address(pdf), len(x))
        step = adam_step(adam.spec, adam.layout, params, *adam.state.values())
        loss, is_finite = self._kernels.native.train(batch, wanted, step)
        note_step(status, is_finite)
        return x.new_tensor(loss)


class CpuRunner(KernelRunner):
    backend = "cpu"
    kernels: CpuKernels

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, torch.float32)
        self.kernels = CpuKernels(spec)

    def fused_step(self, loss: LossSpec, rule: Rule) -> CpuStep:
        return CpuStep(self.kernels, loss)
