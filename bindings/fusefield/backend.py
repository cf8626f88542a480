"""Which implementation serves a tensor's device."""

import torch

from fusefield._native import getenv
from fusefield.cuda.device import Device, device_for
from fusefield.errors import ConfigError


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
