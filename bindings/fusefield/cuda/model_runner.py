"""The runner of an encoding on its own, or with a network whose layers are fused."""

from __future__ import annotations

import torch

from fusefield.cuda.device import Device
from fusefield.cuda.model import ModelKernels
from fusefield.cuda.training import TrainingKernels
from fusefield.optimizers import Rule
from fusefield.runners import KernelRunner
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec


class ModelRunner(KernelRunner):
    backend = "cuda"
    kernels: ModelKernels

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        super().__init__(spec, dtype)
        self.kernels = ModelKernels(spec, dtype, gpu)

    def fused_step(self, loss: LossSpec, rule: Rule) -> TrainingKernels | None:
        return TrainingKernels(self.kernels, loss, rule) if self.spec.network else None
