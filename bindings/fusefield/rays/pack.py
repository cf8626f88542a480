"""Conversions between the ways to say which ray a sample is on."""

import torch
from torch import Tensor


def pack_info(ray_indices: Tensor, n_rays: int | None = None) -> Tensor:
    """Each ray's first sample and count, (n_rays, 2).

    Args:
        ray_indices: The ray of each sample, in rising order.
        n_rays: By default one more than the largest index, which waits for the GPU.

    Example:
        >>> rays.pack_info(torch.tensor([0, 2, 2]), n_rays=3).tolist()
        [[0, 1], [1, 0], [1, 2]]
    """
    check_indices(ray_indices, ray_indices.numel())
    indices = ray_indices.long()
    if n_rays is None:
        n_rays = int(indices.max()) + 1 if len(indices) else 0
    return packed(indices.new_zeros(n_rays).index_add(0, indices, torch.ones_like(indices)))


def packed(counts: Tensor) -> Tensor:
    return torch.stack([counts.cumsum(0) - counts, counts], dim=1)


def first_samples(values: Tensor, packed_info: Tensor | None, indices: Tensor | None) -> Tensor:
    """Marks the flattened `values` with which a ray starts."""
    if values.ndim != 1:
        raise ValueError(
            f"samples of shape {tuple(values.shape)} are batched, and take neither ray indices nor"
            " packed_info"
        )
    n = values.shape[0]
    is_first = torch.arange(n + 1, device=values.device) == 0
    if indices is not None:
        check_indices(indices, n)
        return is_first[:n] | (indices != indices.roll(1))
    if packed_info is None or packed_info.shape[1:] != (2,) or packed_info.is_floating_point():
        raise ValueError("packed_info must hold integers, in the shape (n_rays, 2)")
    starts, counts = packed_info.long().unbind(1)
    borders = torch.stack([starts, starts + counts]).masked_fill(counts == 0, n)
    return is_first.index_fill(0, borders.flatten(), True)[:n]


def check_indices(ray_indices: Tensor, n_samples: int) -> None:
    if ray_indices.shape != (n_samples,) or ray_indices.is_floating_point():
        raise ValueError(
            f"ray_indices is {ray_indices.dtype} of shape {tuple(ray_indices.shape)}, but must hold"
            f" one integer for each of {n_samples} flattened samples"
        )
