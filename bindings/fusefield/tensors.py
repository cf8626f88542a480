"""Checks and conversions that turn a caller's tensors into what the back ends assume."""

import math

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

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
    return tensor if len(shape) == 2 else tensor.reshape(math.prod(shape[:-1]), width)


def as_leaf(tensor: Tensor) -> Tensor:
    """`tensor` outside any graph, in a form that autograd can save."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


def check_params(params: Tensor, n_params: int) -> None:
    if params.shape != (n_params,):
        raise ValueError(
            f"params has shape {tuple(params.shape)}, but this configuration needs a vector of"
            f" {n_params}"
        )


def chosen_device() -> torch.device:
    """That of a `torch.device` context or `set_default_device`, or else the GPU if there is one."""
    for mode in reversed(_get_current_function_mode_stack()):
        if type(mode).__name__ == "DeviceContext":
            return torch.device(mode.device)
    # A process that was forked after CUDA started, such as a DataLoader's worker, cannot use it.
    has_gpu = not torch.cuda._is_in_bad_fork() and torch.cuda.is_available()
    return torch.device("cuda" if has_gpu else "cpu")


def as_dense(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`tensor` as kernels can read it: of `dtype`, contiguous and aligned. Rarely a copy."""
    address = tensor.data_ptr()
    if address and not address % ALIGNMENT and tensor.dtype is dtype and tensor.is_contiguous():
        return tensor
    if tensor.dtype is dtype and not tensor.numel():  # as are most encodings' params
        return tensor.clone()  # or autograd would take an optimizer's step on them for a change
    if tensor._is_zerotensor():  # autograd hands out zeros without memory, as the gradient of sgn
        return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
