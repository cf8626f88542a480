"""A training step on the kernels, from inputs and targets to updated parameters."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fusefield.cuda import mlp, passes
from fusefield.cuda.launch import Launch
from fusefield.cuda.model import ModelKernels, address_of, chunk_seed, seed_on_device
from fusefield.cuda.schedule import Schedule
from fusefield.cuda.workspace import Workspace
from fusefield.fused_step import FusedStep
from fusefield.optimizers import Adam, Rule, deferred_adam
from fusefield.reference.grid import Seed
from fusefield.specs.loss import LossSpec


def _prediction(work: Workspace) -> list[Launch]:
    """The part of `Trainer.predict` that is slow to compile, and the same for every batch size."""
    assert work.spec.network
    return mlp.forward(work, work.spec.network, torch.float32)


class TrainingKernels(FusedStep):
    """Applies Adam inside the kernels for a batch of one chunk, and else stores the gradient."""

    def __init__(self, kernels: ModelKernels, loss: LossSpec, rule: Rule) -> None:
        self._spec, self._gpu = kernels.spec, kernels.gpu
        schedule = partial(
            Schedule, kernels.spec, kernels.dtype, kernels.gpu, likely_next=_prediction
        )
        self._to_gradient = schedule(partial(passes.train, loss=loss, adam=None))
        if rule.accepts_deferred_gradient:
            planner = partial(passes.train, loss=loss, adam=deferred_adam(rule).spec)
            self.max_adam_samples = self._to_gradient.chunk
            self._with_adam = schedule(planner, self.max_adam_samples)

    def loss_and_gradient(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        n, schedule = x.shape[0], self._to_gradient
        loss, gradient = x.new_empty(()), torch.empty_like(params)
        for first in range(0, n, schedule.chunk):
            rows = x, targets, pdf
            if n > schedule.chunk:
                part = slice(first, first + schedule.chunk)
                rows = x[part], targets[part], None if pdf is None else pdf[part]
            sink = gradient.data_ptr(), first
            self._run(schedule, *rows, params, chunk_seed(seed, first), 0, n, loss, sink)
        return loss, gradient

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
        loss, n, sink = x.new_empty(()), x.shape[0], adam.pointers()
        self._run(self._with_adam, x, targets, pdf, params, seed, status.data_ptr(), n, loss, sink)
        return loss

    def _run(
        self,
        schedule: Schedule,
        x: Tensor,
        targets: Tensor,
        pdf: Tensor | None,
        params: Tensor,
        seed: Seed,
        status: int,
        n_batch_samples: int,
        loss: Tensor,
        sink: tuple[int, ...],
    ) -> None:
        n, placed_seed = x.shape[0], seed_on_device(self._spec, seed, x)
        plan, scratch_bytes, _ = schedule[n]
        self._gpu.run_with_scratch(
            plan,
            scratch_bytes,
            x.data_ptr(),
            n,
            params.data_ptr(),
            targets.data_ptr(),
            0,
            address_of(placed_seed),
            status,
            0 if pdf is None else pdf.data_ptr(),
            n_batch_samples,
            loss.data_ptr(),
            *sink,
        )
