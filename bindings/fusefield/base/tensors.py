"""Checks and conversions that turn a caller's tensors into what the back ends assume."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.base import torch_internals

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


def as_count(count: Tensor, x: Tensor) -> Tensor:
    """A copy in int64, so that the backward pass sees the count that the forward pass saw."""
    if not isinstance(count, Tensor) or count.dtype not in (torch.int32, torch.int64):
        found = count.dtype if isinstance(count, Tensor) else type(count).__name__
        raise TypeError(f"count is {found}, but must be a tensor of torch.int32 or torch.int64")
    if count.numel() != 1 or count.device != x.device or x.ndim != 2:
        raise ValueError(
            f"count has the shape {tuple(count.shape)} and is on {count.device}, but must be one"
            f" number on {x.device}, for an input of two dimensions, not {x.ndim}"
        )
    return count.reshape(()).to(torch.int64, copy=True)


def first_rows(rows: Tensor, count: Tensor | None) -> Tensor:
    """With zeros from row `count` on."""
    if count is None:
        return rows
    is_counted = torch.arange(rows.shape[0], device=rows.device) < count
    return rows.where(is_counted.view(-1, *[1] * (rows.ndim - 1)), 0)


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
    # A process that was forked after CUDA started, such as a DataLoader's worker, cannot use it.
    return torch_internals.default_device() or torch.device(
        "cuda"
        if not torch_internals.is_forked_after_cuda() and torch.cuda.is_available()
        else "cpu"
    )


def as_dense(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`tensor` as kernels can read it: of `dtype`, contiguous and aligned. Rarely a copy."""
    address = tensor.data_ptr()
    if address and not address % ALIGNMENT and tensor.dtype is dtype and tensor.is_contiguous():
        return tensor
    if tensor.dtype is dtype and not tensor.numel():  # as are most encodings' params
        return tensor.clone()  # or autograd would take an optimizer's step on them for a change
    if not address and tensor.numel():  # autograd hands out zeros without memory, as for sgn
        return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many at once, as from `is_grads_batched` or `vmap`."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def in_chunks(size: int, *tensors: Any) -> list[tuple[int, int, Sequence[Any]]]:
    """Each chunk's first row, its number of rows, and those rows of `tensors`. None stays None."""
    n_rows = tensors[0].shape[0]
    if 0 < n_rows <= size:  # slicing would take as long as a small batch's kernels
        return [(0, n_rows, tensors)]
    return [
        (i, min(size, n_rows - i), [None if t is None else t[i : i + size] for t in tensors])
        for i in range(0, n_rows, size)
    ]
