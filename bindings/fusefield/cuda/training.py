"""A training step on the kernels, from inputs and targets to updated parameters."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fusefield.cuda import passes
from fusefield.cuda.model import ModelKernels, chunk_seed
from fusefield.cuda.schedule import Schedule
from fusefield.optimizers import Adam, Rule
from fusefield.specs.loss import LossSpec


class TrainingKernels:
    """Applies Adam inside the kernels where it can, and else hands a gradient to the rule."""

    def __init__(self, kernels: ModelKernels, loss: LossSpec, rule: Rule) -> None:
        self._gpu = kernels.gpu
        self._rule = rule
        schedule = partial(Schedule, kernels.spec, kernels.dtype, kernels.gpu)
        self._to_gradient = schedule(partial(passes.train, loss=loss, adam=None))
        self._with_adam = None
        if rule.accepts_deferred_gradient:
            adam = next(each for _, each in rule.named_rules() if isinstance(each, Adam))
            planner = partial(passes.train, loss=loss, adam=adam.spec)
            self._with_adam = schedule(planner, self._to_gradient.chunk)

    def step(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: int
    ) -> Tensor:
        """For tensors that are checked, contiguous, aligned and not empty. Returns the loss."""
        n, chunk, schedule = x.shape[0], self._to_gradient.chunk, self._with_adam
        loss = x.new_empty(())
        if schedule is not None and n <= chunk:
            rule, batch = self._rule, (x, targets, pdf, params, seed, n, loss)
            if type(rule) is Adam:
                self._run(schedule, *batch, rule.pointers())
            else:
                rule.step(params, lambda adam: self._run(schedule, *batch, adam.pointers()))
            return loss

        gradient = torch.empty_like(params)
        for first in range(0, n, chunk):
            part = slice(first, first + chunk)
            rows = x[part], targets[part], None if pdf is None else pdf[part]
            sink = gradient.data_ptr(), first
            self._run(self._to_gradient, *rows, params, chunk_seed(seed, first), n, loss, sink)
        self._rule.step(params.detach(), gradient)
        return loss

    def _run(
        self,
        schedule: Schedule,
        x: Tensor,
        targets: Tensor,
        pdf: Tensor | None,
        params: Tensor,
        seed: int,
        n_batch_samples: int,
        loss: Tensor,
        sink: tuple[int, ...],
    ) -> None:
        n = x.shape[0]
        plan, scratch_bytes, _ = schedule[n]
        self._gpu.run_with_scratch(
            plan,
            scratch_bytes,
            x.data_ptr(),
            n,
            params.data_ptr(),
            targets.data_ptr(),
            0,
            seed,
            0,
            0 if pdf is None else pdf.data_ptr(),
            n_batch_samples,
            loss.data_ptr(),
            *sink,
        )
