"""Which implementation serves a tensor's device."""

import warnings

import torch

from fusefield._native import getenv
from fusefield.cpu.borrowed import has_blas
from fusefield.cpu.runner import CpuRunner
from fusefield.cuda import cutlass
from fusefield.cuda.device import Device, device_for
from fusefield.cuda.layered_runner import LayeredRunner
from fusefield.cuda.mlp import can_fuse
from fusefield.cuda.model import missing_kernel
from fusefield.cuda.model_runner import ModelRunner
from fusefield.errors import ConfigError
from fusefield.runners import Runner
from fusefield.specs.model import ModelSpec

_UNBUILT = (
    "this network, because Fusefield was built without CUTLASS's headers;"
    " install it again where pip can fetch nvidia-cutlass"
)
_NO_BLAS = "networks on the CPU, because this build of PyTorch exports no BLAS"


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


def serves_natively(device: torch.device) -> bool:
    """Whether the CPU back end serves float32 tensors on `device`."""
    return device.type == "cpu" and forced_backend() != "reference" and not kernel_device(device)


def choose_runner(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Runner:
    gpu = kernel_device(device)
    if gpu is None:
        return _choose_for_cpu(spec, dtype) if serves_natively(device) else Runner(spec, dtype)
    missing = missing_kernel(spec, dtype, gpu.limits)
    if missing is None:
        if spec.network is None or can_fuse(spec.network, dtype, gpu.limits):
            return ModelRunner(spec, dtype, gpu)
        if cutlass.is_bundled():
            return LayeredRunner(spec, dtype, gpu)
    return _fall_back(spec, dtype, "cuda", missing, _UNBUILT)


def _choose_for_cpu(spec: ModelSpec, dtype: torch.dtype) -> Runner:
    # Half precision would only slow a CPU down. Those who ask for it get a GPU's rounding.
    missing = None if dtype is torch.float32 else dtype
    if missing is None and (spec.network is None or has_blas()):
        return CpuRunner(spec)
    return _fall_back(spec, dtype, "cpu", missing, _NO_BLAS)


def _fall_back(
    spec: ModelSpec, dtype: torch.dtype, backend: str, missing: object, unbuilt: str
) -> Runner:
    """`missing` is what `backend` never serves. If it is None, this installation is to blame."""
    if forced_backend() == backend:
        raise ConfigError(
            f"FUSEFIELD_BACKEND is {backend}, but there is no kernel for {missing or unbuilt}"
        )
    if missing is None:
        warnings.warn(f"plain PyTorch runs {unbuilt}", stacklevel=1)
    return Runner(spec, dtype)
