"""Choosing the device and the CPU threads that a task runs on."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fusefield.tasks.errors import TaskError

_SMALL_BATCH = 2**13


def choose_device(name: str | None) -> torch.device:
    """The named device if it exists. With no name, the current GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    gpu = re.fullmatch(r"cuda(?::(0|[1-9][0-9]*))?", name)
    if gpu is None:
        raise TaskError(f"the device is {name!r}, but must be cpu, cuda or cuda:N")
    n_gpus = torch.cuda.device_count()
    if int(gpu[1] or 0) >= n_gpus:
        found = {0: "no GPU", 1: "only cuda:0"}.get(n_gpus, f"only cuda:0 to cuda:{n_gpus - 1}")
        raise TaskError(f"the device is {name!r}, but PyTorch {torch.__version__} finds {found}")
    return torch.device(name)


@contextmanager
def cpu_threads_for(backend: str, batch: int) -> Iterator[None]:
    """Give small batches of the reference one thread instead of two, unless the user chose.

    A second thread gains them about a tenth. But the two spin while they wait for each other, so
    a step takes several times as long as soon as another program wants a core.
    """
    n_threads = torch.get_num_threads()
    small = backend == "reference" and batch <= _SMALL_BATCH
    if not small or n_threads != 2 or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)
