"""What may not happen while a CUDA graph is being captured."""

import torch


def is_capturing(device: torch.device) -> bool:
    """A capture makes its own GPU the current one."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, what: str, reason: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph: {reason}")
