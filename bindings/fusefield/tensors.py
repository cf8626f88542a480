"""Checks and conversions that turn a caller's tensors into what the back ends assume."""

import torch
from torch import Tensor

ALIGNMENT = 16  # the widest access of any kernel, in bytes


def as_rows(tensor: Tensor, width: int, device: torch.device, name: str) -> Tensor:
    """`tensor` as [batch, width]."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    shape = tensor.shape
    if not shape or shape[-1] != width:
        found = f"has width {shape[-1]}" if shape else "is a scalar"
        raise ValueError(
            f"{name} {found} (shape {tuple(shape)}), but the model takes width {width}"
        )
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the model is on {device}")
    return tensor if len(shape) == 2 else tensor.reshape(shape[:-1].numel(), width)


def as_dense(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`tensor` as kernels can read it: of `dtype`, contiguous and aligned. Rarely a copy."""
    address = tensor.data_ptr()
    if address and not address % ALIGNMENT and tensor.dtype is dtype and tensor.is_contiguous():
        return tensor
    if tensor._is_zerotensor():  # autograd hands out zeros without memory, as the gradient of sgn
        return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
