"""The emulator behind the interface of `fusefield.cuda.device.Device`."""

import operator
import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from emulator import build
from fusefield.cuda.architectures import require_fit
from fusefield.errors import KernelError

_HOPPER_ATOMS = "64x64x16_F32F16F16", "64x64x32_S32S8S8"  # those of include/gemm_hopper.cu
_PORTABLE = "ThreadProduct", "SplitProduct", "SM75_16x8x8_F32F16F16"  # see include/cute.h
_runtime_lock = threading.Lock()  # the runtime's state is global


class EmulatedDevice:
    """Runs launches at once, on pointers to the CPU's memory."""

    def __init__(self, limits):
        self.limits = limits

    def plan(self, launches):
        launches = [launch for launch in launches if 0 not in launch.blocks]
        for launch in launches:
            require_fit(launch, self.limits)
            if not _can_run(launch):
                pytest.skip(f"the emulator cannot run this product of {launch.file}")
        with _runtime_lock:
            build.runtime()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(zip(launches, pool.map(self._kernel, launches), strict=True))

    def preload(self, launches):
        """g++ is too slow to compile what a test may never run."""

    def run(self, plan, *values):
        for launch, kernel in plan:
            arguments = _fill_slots(launch, values)
            with _runtime_lock:
                error = build.runtime().launch(
                    kernel,
                    arguments.data_ptr(),
                    *launch.blocks,
                    launch.threads,
                    launch.shared_bytes,
                )
            if error:
                raise KernelError(f"{launch.kernel}: {error.decode()}")

    def run_with_scratch(self, plan, n_bytes, values=()):
        guard = 4096
        scratch = torch.full((guard + n_bytes + guard,), 0xFF, dtype=torch.uint8)
        self.run(plan, scratch.data_ptr() + guard, *values)
        if (scratch[:guard] != 0xFF).any() or (scratch[-guard:] != 0xFF).any():
            raise KernelError("a kernel wrote outside its scratch memory")

    def _kernel(self, launch):
        return build.kernel(launch.source, launch.file, self.limits.arch)


def _can_run(launch):
    if launch.file == "gemm_hopper":
        return any(atom in launch.kernel for atom in _HOPPER_ATOMS)
    return launch.file != "gemm_portable" or any(name in launch.kernel for name in _PORTABLE)


def _fill_slots(launch, values):
    packed, slots, _ = launch.packed
    arguments = bytearray(packed)
    for position, index in slots:
        (offset,) = struct.unpack_from("<q", packed, position)
        struct.pack_into(
            "<Q", arguments, position, (operator.index(values[index]) + offset) % 2**64
        )
    return torch.frombuffer(arguments, dtype=torch.uint8).clone()  # aligned as tensor maps need
