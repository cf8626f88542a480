"""The one place that chooses between the GPU's kernels, the CPU's and the reference."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from fusefield._native import getenv
from fusefield.cpu.kernels import CpuKernels
from fusefield.cuda.device import Device, device_for
from fusefield.cuda.fused.kernels import FusedKernels, missing_kernel
from fusefield.cuda.fused.mlp import can_fuse
from fusefield.cuda.layered.kernels import LayeredKernels
from fusefield.cuda.layered.quantized import QuantizedKernels, compiler_obstacle, has_kernels
from fusefield.errors import ConfigError
from fusefield.kernels import Kernels
from fusefield.specs.model import ModelSpec

_HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")  # from PyTorch 2.9 on


class Implementations(NamedTuple):
    """Of one operation, with the same arguments. That for a GPU takes its `Device` first."""

    reference: Callable[..., Any]
    cuda: Callable[..., Any] | None = None
    cpu: Callable[..., Any] | None = None


def forced_backend() -> str | None:
    name = getenv("FUSEFIELD_BACKEND") or None
    if name not in (None, "cpu", "cuda", "reference"):
        raise ConfigError(f"FUSEFIELD_BACKEND is {name!r}, but must be cpu, cuda or reference")
    return name


def kernel_device(device: torch.device) -> Device | None:
    """The GPU whose kernels serve tensors on `device`, if any."""
    forced = forced_backend()
    if forced == "reference" or (forced == "cpu" and device.type == "cpu"):
        return None
    gpu = None if forced == "cpu" else device_for(device)
    if gpu is None and forced:
        raise ConfigError(f"FUSEFIELD_BACKEND is {forced}, but there are no kernels for {device}")
    return gpu


def choose(among: Implementations, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    if dtype is torch.float64:
        return among.reference
    if among.cuda and (gpu := kernel_device(device)):
        return partial(among.cuda, gpu)
    return among.cpu if among.cpu and _is_native(device) else among.reference


def switches(dtype: torch.dtype | None) -> tuple[str | None, bool]:
    """All that `choose_kernels` reads besides its arguments, as a key for its results."""
    return getenv("FUSEFIELD_BACKEND"), dtype is torch.float32 and _allows_tf32()


def choose_kernels(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Kernels | None:
    """For a model without attention. None leaves it to the reference."""
    if gpu := kernel_device(device):
        missing = missing_kernel(spec, dtype, gpu.limits)
        if missing is None:
            if spec.network is None or can_fuse(spec.network, dtype, gpu.limits):
                return FusedKernels(spec, dtype, gpu)
            return LayeredKernels(spec, dtype, gpu, tf32=switches(dtype)[1])
        _refuse_if_forced("cuda", missing)
    elif _is_native(device):
        if dtype is torch.float32:
            return CpuKernels(spec)
        # Half precision would only slow a CPU down. Those who ask for it get a GPU's rounding.
        _refuse_if_forced("cpu", str(dtype))
    return None


def choose_quantized_kernels(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device
) -> QuantizedKernels | None:
    gpu = kernel_device(device)
    if gpu and has_kernels(spec, dtype, gpu.limits):
        obstacle = compiler_obstacle(spec, dtype, gpu.limits)
        if obstacle is None:
            return QuantizedKernels(spec, dtype, gpu)
        _refuse_if_forced("cuda", obstacle)
        warnings.warn(f"plain PyTorch runs {obstacle}", stacklevel=1)
    if forced_backend() == "cuda":
        raise ConfigError(
            f"FUSEFIELD_BACKEND is cuda, but {device} has no kernels for this model in"
            f" {dtype}. float8 needs compute capability 8.9; torch.int8 runs on all"
        )
    if forced_backend() == "cpu":
        raise ConfigError(
            "FUSEFIELD_BACKEND is cpu, but quantised models have no kernels for the CPU:"
            " unset it, and they run on the reference"
        )
    return None


def _is_native(device: torch.device) -> bool:
    return device.type == "cpu" and forced_backend() != "reference"


def _allows_tf32() -> bool:
    # Every way of setting PyTorch's switch shows in the newer name, whereas the older refuses some.
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _HAS_FP32_PRECISION else matmul.allow_tf32)


def _refuse_if_forced(backend: str, missing: str) -> None:
    if forced_backend() == backend:
        raise ConfigError(f"FUSEFIELD_BACKEND is {backend}, but there is no kernel for {missing}")
