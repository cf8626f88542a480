"""The native code runs on PyTorch's own threads and BLAS, which it finds in the loaded library."""

import functools

import torch

from fusefield._native import borrow_from
from fusefield.base.torch_internals import EXTENSION_FILE


@functools.cache
def has_blas() -> bool:
    """Without it, the native code multiplies matrices with loops of its own."""
    return borrow_from(EXTENSION_FILE)


def thread_count() -> int:
    has_blas()  # the same search finds the threads
    return torch.get_num_threads()
