"""A training step on the kernels, from inputs and targets to updated parameters."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fusefield.base.tensors import address_of, in_chunks
from fusefield.cuda.device import Device
from fusefield.cuda.fused import mlp, passes
from fusefield.cuda.launch import Launch
from fusefield.cuda.planning.schedule import Schedule
from fusefield.cuda.planning.seeds import seed_on_device
from fusefield.cuda.planning.slots import Values
from fusefield.cuda.planning.workspace import Workspace
from fusefield.kernels import AdamState, Batch, TrainingStep
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec
from fusefield.specs.optimizer import AdamSpec


def _prediction(work: Workspace) -> list[Launch]:
    """The part of `Trainer.predict` that is slow to compile, and the same for every batch size."""
    assert work.spec.network
    return mlp.forward(work, work.spec.network, torch.float32)


class FusedStep(TrainingStep):
    """Applies Adam inside the kernels for a batch of one chunk, and else stores the gradient."""

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        gpu: Device,
        loss: LossSpec,
        adam: AdamSpec | None,
    ) -> None:
        self._spec = spec
        schedule = partial(Schedule, spec, dtype, gpu, likely_next=_prediction)
        self._to_gradient = schedule(partial(passes.train, loss=loss, adam=None))
        if adam:
            self.max_adam_samples = chunk = self._to_gradient.chunk
            self._with_adam = schedule(partial(passes.train, loss=loss, adam=adam), chunk)

    def loss_and_gradient(self, batch: Batch, params: Tensor) -> tuple[Tensor, Tensor]:
        x, targets, pdf, seed = batch
        loss, gradient = x.new_empty(()), torch.empty_like(params)
        for first, n, (rows, wanted, density) in in_chunks(
            self._to_gradient.chunk, x, targets, pdf
        ):
            own_seed = seed_on_device(self._spec, seed, first, x)
            values = Values(
                rows.data_ptr(),
                n,
                params.data_ptr(),
                seed=address_of(own_seed),
                gradient=gradient.data_ptr(),
                first_sample=first,
                targets=wanted.data_ptr(),
                pdf=address_of(density),
                n_batch_samples=x.shape[0],
                loss=loss.data_ptr(),
            )
            self._to_gradient.run(values)
        return loss, gradient

    def step_with_adam(
        self, batch: Batch, params: Tensor, adam: AdamState, status: Tensor
    ) -> Tensor:
        x, targets, pdf, seed = batch
        n, loss, own_seed = x.shape[0], x.new_empty(()), seed_on_device(self._spec, seed, 0, x)
        values = Values(
            x.data_ptr(),
            n,
            params.data_ptr(),
            seed=address_of(own_seed),
            targets=targets.data_ptr(),
            pdf=address_of(pdf),
            n_batch_samples=n,
            loss=loss.data_ptr(),
            step_status=status.data_ptr(),
        )
        self._with_adam.run(values, adam.addresses)
        return loss
