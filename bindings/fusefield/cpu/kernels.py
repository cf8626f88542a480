"""A model's passes in native code, in chunks that bound their scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusefield._native import CPU_BLOCK_SIZE, CpuBatch, CpuTargets
from fusefield.base.tensors import as_dense
from fusefield.cpu.adam import adam_step
from fusefield.cpu.borrowed import thread_count
from fusefield.cpu.description import describe
from fusefield.kernels import AdamState, Batch, Kernels, TrainingStep
from fusefield.reference.grid import Seed
from fusefield.reference.step_status import note_step
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec
from fusefield.specs.optimizer import AdamSpec

MAX_CHUNK = 2**18
_MAX_PLANE_BYTES = 2**28
# Up to this width, computing activations again is faster than fetching them from memory.
_MAX_RECOMPUTED_WIDTH = 128
_MAX_ACTIVATION_BYTES = 2**31


def address(rows: Tensor | None, first: int = 0) -> int:
    """Of a row, or 0 for no tensor."""
    return 0 if rows is None else rows.data_ptr() + 4 * first * rows.shape[-1]


class CpuKernels(Kernels):
    backend = "cpu"
    dtype = torch.float32

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.native = describe(spec)
        n_planes = 2 * spec.n_grid_features + sum(len(grid.inputs) for grid in spec.grids)
        n_blocks = _MAX_PLANE_BYTES // (4 * CPU_BLOCK_SIZE * max(n_planes, 1))
        self.chunk = min(MAX_CHUNK, max(n_blocks, 1) * CPU_BLOCK_SIZE)

    def batches(self, x: Tensor, params: Tensor, seed: Seed = 0) -> Iterator[tuple[int, CpuBatch]]:
        """Each chunk with its first row. No rows still make one chunk, which clears a gradient."""
        n, n_threads, seed = x.shape[0], thread_count(), int(seed) % 2**32
        for first in range(0, max(n, 1), self.chunk):
            count = min(self.chunk, n - first)
            yield first, CpuBatch(address(x, first), count, address(params), n_threads, seed, first)

    def infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        return self._outputs(x, params, None).to(output_dtype)

    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, for_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        n_rows, network = x.shape[0] + -x.shape[0] % CPU_BLOCK_SIZE, self.spec.network
        is_wide = network is not None and network.n_neurons > _MAX_RECOMPUTED_WIDTH
        n_activations = self.native.n_activations if is_wide else 0
        if 4 * n_rows * n_activations > _MAX_ACTIVATION_BYTES:
            n_activations = 0
        kept = x.new_empty((n_rows, self.spec.n_grid_features + n_activations))
        return self._outputs(x, params, kept).to(output_dtype), [kept]

    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        kept: Sequence[Tensor],
        wanted: tuple[bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, Tensor | None]:
        upstream, stored = as_dense(upstream), as_dense(kept[0])
        dL_dx = x.new_empty(x.shape) if wanted[0] else None
        dL_dparams = params.new_empty(params.shape) if wanted[1] else None
        for first, batch in self.batches(x, params, seed):
            rows = (
                self._kept_addresses(stored, first),
                address(upstream, first),
                address(dL_dx, first),
            )
            self.native.backward(batch, *rows, address(dL_dparams))
        return dL_dx, dL_dparams

    def training_step(self, loss: LossSpec, adam: AdamSpec | None) -> TrainingStep:
        return _CpuStep(self, loss)

    def _outputs(self, x: Tensor, params: Tensor, kept: Tensor | None) -> Tensor:
        outputs = x.new_empty((x.shape[0], self.spec.n_outputs))
        for first, batch in self.batches(x, params):
            self.native.forward(batch, self._kept_addresses(kept, first), address(outputs, first))
        return outputs

    def _kept_addresses(self, kept: Tensor | None, first: int) -> tuple[int, int]:
        """A chunk's rows are only its room: for planes of features, and then any activations."""
        if kept is None:
            return 0, 0
        features, n_planes = address(kept, first), self.spec.n_grid_features
        n_rows = min(self.chunk, kept.shape[0] - first)
        return features, features + 4 * n_rows * n_planes if kept.shape[1] > n_planes else 0


class _CpuStep(TrainingStep):
    def __init__(self, kernels: CpuKernels, loss: LossSpec) -> None:
        self._kernels, self._loss = kernels, loss.otype
        self._gradient: Tensor | None = None  # kept, since fresh pages cost more than filling them
        self.max_adam_samples = kernels.chunk

    def loss_and_gradient(self, batch: Batch, params: Tensor) -> tuple[Tensor, Tensor]:
        if self._gradient is None:
            with torch.inference_mode(False):
                self._gradient = params.new_empty(params.shape)
        loss = 0.0
        for first, chunk in self._kernels.batches(batch.x, params, batch.seed):
            targets = self._targets(batch, first)
            loss += self._kernels.native.find_gradient(chunk, targets, address(self._gradient))
        return batch.x.new_tensor(loss), self._gradient

    def step_with_adam(
        self, batch: Batch, params: Tensor, adam: AdamState, status: Tensor
    ) -> Tensor:
        ((_, chunk),) = self._kernels.batches(batch.x, params, batch.seed)
        step = adam_step(adam, params)
        loss, is_finite = self._kernels.native.train(chunk, self._targets(batch, 0), step)
        note_step(status, is_finite)
        return batch.x.new_tensor(loss)

    def _targets(self, batch: Batch, first: int) -> CpuTargets:
        rows = address(batch.targets, first), address(batch.pdf, first)
        return CpuTargets(self._loss, *rows, len(batch.x))
