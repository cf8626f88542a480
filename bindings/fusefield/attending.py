"""Attention of very many queries to a set of latents."""

from __future__ import annotations

import math
from numbers import Integral

import torch
from torch import Tensor

from fusefield.autodiff.attention import attend_to_sets
from fusefield.specs.encoding import MAX_TOP_K


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    top_k: int | None = None,
    *,
    fp8: bool = False,
) -> Tensor:
    """As PyTorch's `scaled_dot_product_attention` without a mask, and differentiable to any order.

    No score is stored, so memory does not grow with queries times keys.

    Args:
        q: Queries (..., queries, size).
        k: Keys (..., keys, size). The leading dimensions of all three broadcast.
        v: Values (..., keys, value size).
        scale: The factor on the scores; by default 1 / sqrt(size).
        top_k: Each query attends only to this many of its best keys, up to 32. Ties go to the
            lower index.
        fp8: For inference: a GPU that has FP8 multiplies in that, with some percent of error.

    Example:
        >>> q, latents = torch.randn(4, 1000, 32), torch.randn(4, 64, 32)
        >>> fusefield.attention(q, latents, latents, top_k=8).shape
        torch.Size([4, 1000, 32])
    """
    _check_shapes(q, k, v)
    if top_k is not None and not (
        isinstance(top_k, Integral) and 0 < top_k <= min(MAX_TOP_K, k.shape[-2])
    ):
        raise ValueError(
            f"top_k is {top_k!r}, but must be an integer from 1 to {MAX_TOP_K}, and at most the"
            f" {k.shape[-2]} keys"
        )
    if fp8 and (
        top_k
        or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
    ):
        raise ValueError("fp8 is for inference, under torch.no_grad() and without top_k")
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise TypeError("scale must be a number: to learn it, multiply k by it and pass scale=1")
    factor = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    dtype = _precision_of(q)
    for name, tensor in (("k", k), ("v", v)):
        if tensor.device != q.device or (
            tensor.dtype is not q.dtype and _precision_of(tensor) is not dtype
        ):
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, but q is {q.dtype} on {q.device}"
            )
    q, k, v = (each if each.dtype is dtype else each.to(dtype) for each in (q, k, v))
    if not factor > 0:  # so that the largest score has the largest weight
        k, factor = k * (-1 if factor else 0), abs(factor) or 1.0
    storage = torch.float8_e4m3fn if fp8 and dtype is not torch.float64 else dtype
    settings, leading = (factor, int(top_k or 0), storage), q.shape[:-2]
    if not leading == k.shape[:-2] == v.shape[:-2]:
        return _attend_broadcast(q, k, v, settings)
    sets = [each.reshape(math.prod(leading), *each.shape[-2:]) for each in (q, k, v)]
    return attend_to_sets(sets[0], sets[1], sets[2], *settings).view(*q.shape[:-1], v.shape[-1])


def _attend_broadcast(
    q: Tensor, k: Tensor, v: Tensor, settings: tuple[float, int, torch.dtype]
) -> Tensor:
    """Queries that share their keys and values join one set."""
    try:
        leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    except RuntimeError:
        shapes = ", ".join(str(tuple(each.shape)) for each in (q, k, v))
        raise ValueError(f"q, k and v are {shapes}, whose leading dimensions differ") from None
    shared = torch.broadcast_shapes(k.shape[:-2], v.shape[:-2], (1,) * len(leading))
    order = sorted(range(len(leading)), key=lambda axis: 1 if shared[axis] == 1 else 0)
    n_sets, n_axes = math.prod(shared), len(leading)
    q = q.expand(*leading, -1, -1).permute(*order, n_axes, n_axes + 1)
    n_queries = math.prod([leading[axis] for axis in order if shared[axis] == 1] + [q.shape[-2]])
    k, v = (each.expand(*shared, -1, -1).reshape(n_sets, *each.shape[-2:]) for each in (k, v))
    results = attend_to_sets(q.reshape(n_sets, n_queries, q.shape[-1]), k, v, *settings)
    back = [order.index(axis) for axis in range(n_axes)]
    return results.view(*q.shape[:-1], v.shape[-1]).permute(*back, n_axes, n_axes + 1)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim >= 2):
            raise TypeError(f"{name} must be a tensor of floats with two dimensions or more")
    if not k.shape[-2]:
        raise ValueError(f"k has the shape {tuple(k.shape)}, with no keys to attend to")
    if not 0 < q.shape[-1] == k.shape[-1]:
        raise ValueError(
            f"k has the size {k.shape[-1]} and q {q.shape[-1]}, but both need one above 0"
        )
    if v.shape[-2] != k.shape[-2]:
        raise ValueError(f"v has {v.shape[-2]} values, but k has {k.shape[-2]} keys")


def _precision_of(tensor: Tensor) -> torch.dtype:
    """Under autocast, that of a matrix product."""
    if tensor.is_cuda and not torch.is_autocast_enabled():  # which spares a small call the probe
        return tensor.dtype
    nothing = tensor.new_zeros((0, 0), dtype=torch.float32)
    cast = (nothing @ nothing).dtype
    return tensor.dtype if cast is torch.float32 or tensor.dtype is torch.float64 else cast
