"""The runner of any network, with a matrix product for each layer."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.cuda.device import Device
from fusefield.cuda.layered_model import MAX_CHUNK_BYTES, LayeredKernels
from fusefield.cuda.loss import value_and_gradient
from fusefield.cuda.model import chunk_seed
from fusefield.fused_step import FusedStep
from fusefield.optimizers import Rule
from fusefield.reference.grid import Seed
from fusefield.runners import KernelRunner
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec


class LayeredRunner(KernelRunner):
    backend = "cuda"

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        super().__init__(spec, dtype)
        self._exact = self._rounded = LayeredKernels(spec, dtype, gpu, tf32=False)
        if dtype is torch.float32:
            self._rounded = LayeredKernels(spec, dtype, gpu, tf32=True)

    @property
    def kernels(self) -> LayeredKernels:  # type: ignore[override]
        return self._rounded if _allows_tf32() else self._exact

    def fused_step(self, loss: LossSpec, rule: Rule) -> FusedStep:
        return _LayeredStep(self, loss)


class _LayeredStep(FusedStep):
    def __init__(self, runner: LayeredRunner, loss: LossSpec) -> None:
        self._runner, self._loss = runner, loss
        # The other half is left to the encoding's backward pass.
        n_bytes = MAX_CHUNK_BYTES // (2 if runner.spec.grids else 1)
        self._chunk = runner.kernels.largest_batch(n_bytes)

    def loss_and_gradient(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        n_samples, params = x.shape[0], params.detach()
        if n_samples <= self._chunk:
            return self._of_chunk(x, targets, pdf, params, seed)
        loss, gradient = x.new_zeros(()), torch.zeros_like(params)
        for first in range(0, n_samples, self._chunk):
            rows = slice(first, first + self._chunk)
            batch = x[rows], targets[rows], None if pdf is None else pdf[rows]
            parts = self._of_chunk(*batch, params, chunk_seed(seed, first))
            for total, part in zip((loss, gradient), parts, strict=True):
                total.add_(part, alpha=batch[0].shape[0] / n_samples)
            del parts, part  # or the next chunk's gradient would be a third
        return loss, gradient

    def _of_chunk(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        kernels = self._runner.kernels
        prediction, kept = kernels.forward(x, params, torch.float32, False)
        loss, upstream = value_and_gradient(kernels.gpu, self._loss, prediction, targets, pdf)
        _, gradient = kernels.backward(x, params, upstream, kept, (False, True), seed)
        assert gradient is not None
        return loss, gradient


def _allows_tf32() -> bool:
    # Every way of setting PyTorch's switch shows in the newer name, whereas the older refuses some.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")
