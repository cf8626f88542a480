"""A training step of a network that goes layer by layer, a chunk at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.base.tensors import in_chunks
from fusefield.cuda.device import Device
from fusefield.cuda.planning.seeds import chunk_seed
from fusefield.cuda.updates.loss import value_and_gradient
from fusefield.kernels import Batch, Kernels, TrainingStep
from fusefield.specs.loss import LossSpec


class LayeredStep(TrainingStep):
    def __init__(self, kernels: Kernels, gpu: Device, loss: LossSpec, chunk: int) -> None:
        self._kernels, self._gpu, self._loss, self._chunk = kernels, gpu, loss, chunk

    def loss_and_gradient(self, batch: Batch, params: Tensor) -> tuple[Tensor, Tensor]:
        n_samples, params = batch.x.shape[0], params.detach()
        if n_samples <= self._chunk:
            return self._of_chunk(batch, params)
        loss, gradient = params.new_zeros(()), torch.zeros_like(params)
        for first, n, (x, targets, pdf) in in_chunks(self._chunk, *batch[:3]):
            parts = self._of_chunk(Batch(x, targets, pdf, chunk_seed(batch.seed, first)), params)
            for total, part in zip((loss, gradient), parts, strict=True):
                total.add_(part, alpha=n / n_samples)
            del parts, part  # or the next chunk's gradient would be a third
        return loss, gradient

    def _of_chunk(self, batch: Batch, params: Tensor) -> tuple[Tensor, Tensor]:
        x, targets, pdf, seed = batch
        prediction, kept = self._kernels.forward(x, params, torch.float32, False)
        loss, upstream = value_and_gradient(self._gpu, self._loss, prediction, targets, pdf)
        _, gradient = self._kernels.backward(x, params, upstream, kept, (False, True), seed)
        assert gradient is not None
        return loss, gradient
