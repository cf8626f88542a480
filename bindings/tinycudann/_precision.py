"""The two precisions that tiny-cuda-nn names."""

import enum

import torch


class Precision(enum.Enum):
    """tiny-cuda-nn pickles its own as a blank instance and a number. That gives an equal copy."""

    Fp32 = 0
    Fp16 = 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Precision) and self._value_ == other._value_

    def __hash__(self) -> int:
        return self._value_

    def __int__(self) -> int:
        return self._value_

    def __setstate__(self, value: int) -> None:
        self._value_, self._name_ = value, Precision(value).name


def _member_or_blank(cls: type[Precision], *value: int) -> Precision:
    return enum.Enum.__new__(cls, *value) if value else object.__new__(cls)


Precision.__new__ = staticmethod(_member_or_blank)  # type: ignore[assignment,method-assign]


def preferred_precision() -> Precision:
    """That of a module created now, which goes to the GPU if there is one."""
    return Precision.Fp16 if torch.cuda.is_available() else Precision.Fp32


def default_loss_scale(precision: Precision) -> float:
    return 128.0 if precision == Precision.Fp16 else 1.0


def dtype_of(precision: Precision) -> torch.dtype:
    if not isinstance(precision, Precision):
        raise ValueError(f"precision is {precision!r}, but must be Precision.Fp16 or Fp32")
    return torch.float16 if precision == Precision.Fp16 else torch.float32


def precision_of(dtype: torch.dtype | None) -> Precision:
    if dtype is None:
        return preferred_precision()
    if dtype not in (torch.float16, torch.float32):
        raise ValueError(f"dtype is {dtype!r}, but must be None, torch.float16 or torch.float32")
    return Precision.Fp16 if dtype is torch.float16 else Precision.Fp32
