"""What may not happen while a CUDA graph is being captured."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

# Set during a Trainer's own captures, which it repeats when a module has changed.
is_renewable: ContextVar[bool] = ContextVar("is_renewable", default=False)


def is_capturing(device: torch.device) -> bool:
    """A capture makes its own GPU the current one."""
    return _is_gpu(device) and torch.cuda.is_current_stream_capturing()


@functools.cache
def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"  # which takes PyTorch over a microsecond


def refuse_capture(device: torch.device, what: str, reason: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph: {reason}")


@contextlib.contextmanager
def reacting_to_waits(device: torch.device, reaction: str) -> Iterator[None]:
    """Sets what PyTorch does when it waits for the GPU: "default" is nothing."""
    if device.type != "cuda":
        yield
        return
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(reaction)
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)


def waiting_allowed(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """For work that is done once, and so is no reason not to capture the step around it."""
    return reacting_to_waits(device, "default")
