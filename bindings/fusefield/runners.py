"""One differentiable interface over the back ends, and the choice between them."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _are_transforms_active
from torch._C import _is_tracing
from torch.autograd import forward_ad

from fusefield.autograd import Kernels, differentiable_forward
from fusefield.backend import forced_backend
from fusefield.cuda import cutlass
from fusefield.cuda.device import Device
from fusefield.cuda.layered_model import MAX_CHUNK_BYTES, LayeredKernels
from fusefield.cuda.model import ModelKernels, missing_kernel
from fusefield.errors import ConfigError
from fusefield.reference.model import draw_seed, evaluate
from fusefield.specs.model import ModelSpec
from fusefield.tensors import as_dense, as_rows

_UNBUILT = (
    "this network, because Fusefield was built without CUTLASS's headers;"
    " install it again where pip can fetch nvidia-cutlass"
)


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
        if _are_transforms_active() or forward_ad._current_level >= 0 or _is_tracing():
            # torch.func, forward-mode derivatives and torch.jit.trace follow plain operations only.
            outputs = Runner._evaluate(self, rows, params, output_dtype)
        elif differentiable and torch.is_grad_enabled():
            outputs = self._evaluate(rows, params, output_dtype)
        else:
            outputs = self._infer(rows, params, output_dtype)
        return outputs if rows is x else outputs.view(*x.shape[:-1], outputs.shape[1])

    def training_chunk(self) -> int | None:
        """The most samples to take through autograd at once, where memory must stay bounded."""
        return None

    def _infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        return self._evaluate(x.detach(), params.detach(), output_dtype)

    def _evaluate(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        x = x if x.dtype is wide else x.float()
        with torch.autocast(x.device.type, enabled=False):
            outputs = evaluate(self.spec, x, params.to(wide), self.dtype, draw_seed(self.spec))
        return outputs.to(output_dtype)


class _CudaRunner(Runner):
    backend = "cuda"
    kernels: Kernels

    def _infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        return self.kernels.infer(as_dense(x), as_dense(params), output_dtype)

    def _evaluate(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        if not (params.requires_grad or x.requires_grad):
            return self._infer(x, params, output_dtype)
        return differentiable_forward(as_dense(x), as_dense(params), self.kernels, output_dtype)


class KernelRunner(_CudaRunner):
    """For an encoding on its own, or with a network whose layers are fused."""

    kernels: ModelKernels

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        super().__init__(spec, dtype)
        self.kernels = ModelKernels(spec, dtype, gpu)


class LayeredRunner(_CudaRunner):
    """For any network, with a matrix product for each layer."""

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


def choose_runner(spec: ModelSpec, dtype: torch.dtype, gpu: Device | None) -> Runner:
    if gpu is None:
        return Runner(spec, dtype)
    if missing_kernel(spec, dtype, gpu.limits) is None:
        return KernelRunner(spec, dtype, gpu)
    missing = missing_kernel(ModelSpec(spec.n_inputs, spec.encoding, None), dtype, gpu.limits)
    if missing is None and cutlass.is_bundled():
        return LayeredRunner(spec, dtype, gpu)
    if forced_backend() == "cuda":
        raise ConfigError(
            f"FUSEFIELD_BACKEND is cuda, but there is no kernel for {missing or _UNBUILT}"
        )
    if missing is None:
        warnings.warn(f"plain PyTorch runs {_UNBUILT}", stacklevel=1)
    return Runner(spec, dtype)
