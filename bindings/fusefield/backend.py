"""Which implementation serves a tensor's device."""

import warnings

import torch

from fusefield._native import getenv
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


def forced_backend() -> str | None:
    name = getenv("FUSEFIELD_BACKEND") or None
    if name not in (None, "cuda", "reference"):
        raise ConfigError(f"FUSEFIELD_BACKEND is {name!r}, but must be cuda or reference")
    return name


def kernel_device(device: torch.device) -> Device | None:
    """The GPU whose kernels serve tensors on `device`, or None if the reference does."""
    forced = forced_backend()
    if forced == "reference":
        return None
    gpu = device_for(device)
    if gpu is None and forced == "cuda":
        raise ConfigError(f"FUSEFIELD_BACKEND is cuda, but there are no kernels for {device}")
    return gpu


def choose_runner(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Runner:
    gpu = kernel_device(device)
    if gpu is None:
        return Runner(spec, dtype)
    missing = missing_kernel(spec, dtype, gpu.limits)
    if missing is None:
        if spec.network is None or can_fuse(spec.network, dtype, gpu.limits):
            return ModelRunner(spec, dtype, gpu)
        if cutlass.is_bundled():
            return LayeredRunner(spec, dtype, gpu)
    if forced_backend() == "cuda":
        raise ConfigError(
            f"FUSEFIELD_BACKEND is cuda, but there is no kernel for {missing or _UNBUILT}"
        )
    if missing is None:
        warnings.warn(f"plain PyTorch runs {_UNBUILT}", stacklevel=1)
    return Runner(spec, dtype)
