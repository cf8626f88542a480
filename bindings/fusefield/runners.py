"""One differentiable interface over the back ends, and the choice between them."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.autograd import differentiable_forward
from fusefield.backend import forced_backend
from fusefield.cuda.device import Device
from fusefield.cuda.model import ModelKernels, missing_kernel
from fusefield.errors import ConfigError
from fusefield.reference.model import draw_seed, evaluate
from fusefield.reference.network import run_network
from fusefield.specs.model import ModelSpec
from fusefield.tensors import as_dense, as_rows


class Runner:
    """Evaluates a model. This base class does so with the reference."""

    backend = "reference"

    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        self.spec = spec
        self.dtype = dtype

    def __call__(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, differentiable: bool = True
    ) -> Tensor:
        """From [..., inputs] to [..., outputs]."""
        rows = as_rows(x, self.spec.n_inputs, params.device, "the input")
        if differentiable and torch.is_grad_enabled():
            outputs = self._evaluate(rows, params, output_dtype)
        else:
            outputs = self._infer(rows, params, output_dtype)
        return outputs if rows is x else outputs.view(*x.shape[:-1], outputs.shape[1])

    def _infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        return self._evaluate(x.detach(), params.detach(), output_dtype)

    def _evaluate(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        x = x if x.dtype is wide else x.float()
        with torch.autocast(x.device.type, enabled=False):
            outputs = evaluate(self.spec, x, params.to(wide), self.dtype, draw_seed(self.spec))
        return outputs.to(output_dtype)


class KernelRunner(Runner):
    backend = "cuda"

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        super().__init__(spec, dtype)
        self.kernels = ModelKernels(spec, dtype, gpu)

    def _infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        return self.kernels.infer(as_dense(x), as_dense(params), output_dtype)

    def _evaluate(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        if not (params.requires_grad or x.requires_grad):
            return self._infer(x, params, output_dtype)
        return differentiable_forward(as_dense(x), as_dense(params), self.kernels, output_dtype)


class KernelEncodingRunner(Runner):
    """Kernels for the encoding, and the reference for a network that no kernel takes."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        super().__init__(spec, dtype)
        self._encode = KernelRunner(ModelSpec(spec.n_inputs, spec.encoding, None), dtype, gpu)

    def _evaluate(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        spec = self.spec
        assert spec.network
        matrices, tables = params.float().split([spec.n_matrix_params, self._encode.spec.n_params])
        encoded = self._encode(x, tables, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            return run_network(spec.network, encoded, matrices, self.dtype).to(output_dtype)


def choose_runner(spec: ModelSpec, dtype: torch.dtype, gpu: Device | None) -> Runner:
    if gpu is None:
        return Runner(spec, dtype)
    missing = missing_kernel(spec, dtype, gpu.limits)
    if missing is None:
        return KernelRunner(spec, dtype, gpu)
    if forced_backend() == "cuda":
        raise ConfigError(f"FUSEFIELD_BACKEND is cuda, but there is no kernel for {missing}")
    if missing_kernel(ModelSpec(spec.n_inputs, spec.encoding, None), dtype, gpu.limits) is None:
        return KernelEncodingRunner(spec, dtype, gpu)
    return Runner(spec, dtype)
