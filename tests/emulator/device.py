"""The emulator behind the interface of `fusefield.cuda.device.Device`."""

import operator
import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from emulator import build
from fusefield.cuda.architectures import require_fit
from fusefield.errors import KernelError

_runtime_lock = threading.Lock()  # the runtime's state is global


class EmulatedDevice:
    """Runs launches at once, on pointers to the CPU's memory."""

    def __init__(self, limits):
        self.limits = limits

    def plan(self, launches):
        launches = [launch for launch in launches if 0 not in launch.blocks]
        for launch in launches:
            require_fit(launch, self.limits)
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
                    kernel, arguments, *launch.blocks, launch.threads, launch.shared_bytes
                )
            if error:
                raise KernelError(f"{launch.kernel}: {error.decode()}")

    def run_with_scratch(self, plan, n_bytes, *values):
        guard = 4096
        scratch = torch.full((guard + n_bytes + guard,), 0xFF, dtype=torch.uint8)
        self.run(plan, scratch.data_ptr() + guard, *values)
        if (scratch[:guard] != 0xFF).any() or (scratch[-guard:] != 0xFF).any():
            raise KernelError("a kernel wrote outside its scratch memory")

    def _kernel(self, launch):
        return build.kernel(launch.source, launch.file, self.limits.arch)


def _fill_slots(launch, values):
    packed, slots = launch.packed
    arguments = bytearray(packed)
    for position, index in slots:
        (offset,) = struct.unpack_from("<q", packed, position)
        struct.pack_into(
            "<Q", arguments, position, (operator.index(values[index]) + offset) % 2**64
        )
    return bytes(arguments)
