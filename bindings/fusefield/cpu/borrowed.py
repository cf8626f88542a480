"""The native code runs on PyTorch's own threads and BLAS, which it finds in the loaded library."""

import functools

import torch

from fusefield._native import borrow_from


@functools.cache
def has_blas() -> bool:
    return borrow_from(torch._C.__file__)


def thread_count() -> int:
    has_blas()  # the same search finds the threads
    return torch.get_num_threads()
