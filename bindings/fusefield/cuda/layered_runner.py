"""The runner of any network, with a matrix product for each layer."""

from __future__ import annotations

import torch

from fusefield.cuda.device import Device
from fusefield.cuda.layered_model import MAX_CHUNK_BYTES, LayeredKernels
from fusefield.runners import KernelRunner
from fusefield.specs.model import ModelSpec


class LayeredRunner(KernelRunner):
    backend = "cuda"

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        super().__init__(spec, dtype)
        self._exact = self._rounded = LayeredKernels(spec, dtype, gpu, tf32=False)
        if dtype is torch.float32:
            self._rounded = LayeredKernels(spec, dtype, gpu, tf32=True)
        # The other half is left to the encoding's backward pass.
        self._training_chunk = self._exact.largest_batch(
            MAX_CHUNK_BYTES // (2 if spec.grids else 1)
        )

    @property
    def kernels(self) -> LayeredKernels:  # type: ignore[override]
        # Every way of setting PyTorch's switch shows here, whereas allow_tf32 refuses some.
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return self._rounded if allows_tf32 else self._exact

    def training_chunk(self) -> int:
        return self._training_chunk
