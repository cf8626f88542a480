"""The two precisions that tiny-cuda-nn names."""

import enum

import torch


class Precision(enum.Enum):
    Fp32 = 0
    Fp16 = 1


def preferred_precision() -> Precision:
    """That of a module created now, which goes to the GPU if there is one."""
    return Precision.Fp16 if torch.cuda.is_available() else Precision.Fp32


def default_loss_scale(precision: Precision) -> float:
    return 128.0 if precision == Precision.Fp16 else 1.0


def dtype_of(precision: Precision) -> torch.dtype:
    if not isinstance(precision, Precision):
        raise ValueError(f"precision is {precision!r}, but must be Precision.Fp16 or Fp32")
    return torch.float16 if precision is Precision.Fp16 else torch.float32


def precision_of(dtype: torch.dtype | None) -> Precision:
    if dtype is None:
        return preferred_precision()
    if dtype not in (torch.float16, torch.float32):
        raise ValueError(f"dtype is {dtype!r}, but must be None, torch.float16 or torch.float32")
    return Precision.Fp16 if dtype is torch.float16 else Precision.Fp32
