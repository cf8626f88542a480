"""A GPU that compiles, loads and runs launches."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusefield._native import Gpu, Kernel, Plan
from fusefield._native import Launch as PreparedLaunch
from fusefield.base import torch_internals
from fusefield.base.system import CUDA_FILES
from fusefield.cuda import nvrtc, nvrtc_library
from fusefield.cuda.architectures import OLDEST, PORTABLE, limits_of, require_fit
from fusefield.cuda.launch import Launch, Limits
from fusefield.errors import KernelError

__all__ = ["Device", "Plan", "device_for", "driver_release"]

_DRIVER_LIBRARY = CUDA_FILES.driver


class _OldGpuError(KernelError):
    pass


class Device:
    """The GPU `cuda:index`. With `arch`, it runs the code of that older architecture."""

    def __init__(self, index: int, arch: int | None = None) -> None:
        self._index = index
        self._gpu = Gpu(_DRIVER_LIBRARY, index)
        self._sm = self._gpu.compute_capability
        if self._sm < OLDEST:
            raise _OldGpuError(
                f"cuda:{index} has compute capability {self._sm / 10}, and the kernels need "
                f"{OLDEST / 10} or newer"
            )
        self.limits = _limits(self._gpu, arch)
        self._kernels: dict[str, Kernel] = {}
        self._loading = threading.Lock()

    def plan(self, launches: Sequence[Launch]) -> Plan:
        """Readies `launches` for `run`, compiling the kernels that this device has not seen."""
        launches = [launch for launch in launches if 0 not in launch.blocks]
        for launch in launches:
            require_fit(launch, self.limits)
        prepared = [
            PreparedLaunch(
                kernel,
                launch.blocks,
                launch.threads,
                launch.shared_bytes,
                launch.packed.data,
                launch.packed.slots,
                launch.starts_early and self.limits.arch >= 90,
                launch.n_tensor_maps,
            )
            for launch, kernel in zip(launches, self._kernels_of(launches), strict=True)
        ]
        return Plan(self._gpu, prepared)

    def preload(self, launches: Sequence[Launch]) -> None:
        """Compiles the kernels of several plans at once, on more cores than one plan would use."""
        self._kernels_of([launch for launch in launches if 0 not in launch.blocks])

    def run(self, plan: Plan, *values: int) -> None:
        """Issues the plan on this device's current stream, with `values[i]` for `Slot(i)`."""
        plan.run(torch_internals.current_stream(self._index), values)

    def run_with_scratch(self, plan: Plan, n_bytes: int, values: tuple[int, ...] = ()) -> None:
        """Like `run`, with scratch memory as the first value.

        The memory goes back to PyTorch at once. Only later work on the same stream can get it.
        """
        stream = torch_internals.current_stream(self._index)
        if not n_bytes:
            plan.run(stream, (0, *values))
        elif torch_internals.current_gpu() != self._index:
            with torch.cuda.device(self._index):
                self.run_with_scratch(plan, n_bytes, values)
        else:
            # A third of the cost of a tensor.
            scratch = torch_internals.allocate(n_bytes, stream)
            try:
                plan.run(stream, (scratch, *values))
            finally:
                torch_internals.free(scratch)

    def _kernels_of(self, launches: Sequence[Launch]) -> list[Kernel]:
        sources = [launch.source for launch in launches]
        if not all(source in self._kernels for source in sources):
            self._load({s: launch.file for s, launch in zip(sources, launches, strict=True)})
        return [self._kernels[source] for source in sources]

    def _load(self, entry_names: dict[str, str]) -> None:
        with self._loading:
            missing = [source for source in entry_names if source not in self._kernels]
            cubins = nvrtc.cached_cubins(missing, self._sm, self.limits.arch)
            for source, cubin in zip(missing, cubins, strict=True):
                self._kernels[source] = Kernel(self._gpu, cubin, entry_names[source])


def _limits(gpu: Gpu, arch: int | None) -> Limits:
    own = Limits(gpu.compute_capability, gpu.n_multiprocessors, gpu.shared_bytes, gpu.cache_bytes)
    if arch is None or arch == own.arch:
        return own
    if arch not in PORTABLE or arch > own.arch:
        allowed = sorted({own.arch, *(older for older in PORTABLE if older < own.arch)})
        raise ValueError(f"FUSEFIELD_ARCH is {arch}, but this GPU can only run one of {allowed}")
    shared_bytes = min(limits_of(arch, own.n_multiprocessors).shared_bytes, own.shared_bytes)
    return replace(own, arch=arch, shared_bytes=shared_bytes, own_shared_bytes=own.shared_bytes)


def _forced_arch() -> int | None:
    text = os.environ.get("FUSEFIELD_ARCH")
    if not text:
        return None
    if not text.isdecimal():
        raise ValueError(f"FUSEFIELD_ARCH is {text!r}, but must be one of {list(PORTABLE)}")
    return int(text)


_devices: dict[torch.device, Device | None] = {}


def device_for(device: torch.device) -> Device | None:
    """The one `Device` behind a PyTorch device, or None if no kernel runs there."""
    try:
        return _devices[device]
    except KeyError:
        pass
    if device.type != "cuda" or torch.version.hip:  # ROCm calls its GPUs "cuda" too
        return _devices.setdefault(device, None)
    if device.index is None:
        return device_for(torch.device("cuda", torch.cuda.current_device()))
    try:
        gpu = Device(device.index, _forced_arch())
    except _OldGpuError as reason:
        warnings.warn(f"{reason}, so plain PyTorch runs the models there, slowly", stacklevel=1)
        gpu = None
    return _devices.setdefault(device, gpu)


def driver_release() -> nvrtc_library.Release | None:
    """The newest CUDA release that NVIDIA's driver supports, if there is one. Starts no GPU."""
    number = ctypes.c_int()
    try:
        failed = ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if failed else divmod(number.value // 10, 100)
