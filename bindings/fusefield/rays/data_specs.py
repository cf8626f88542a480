"""Distances along rays, batched or flattened."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class RaySamples:
    """Points along rays.

    Args:
        vals: Their distances, (n_rays, n_samples) or flattened.
        packed_info: For flattened `vals`, each ray's first sample and count.
        ray_indices: For flattened `vals`, the ray of each sample. One of the two is needed.
        is_valid: Which entries of `vals` are in use.

    Example:
        >>> rays.RaySamples(torch.rand(4, 16)).vals.shape
        torch.Size([4, 16])
    """

    vals: Tensor
    packed_info: Tensor | None = None
    ray_indices: Tensor | None = None
    is_valid: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """That of `vals`."""
        return self.vals.device


@dataclass
class RayIntervals:
    """Stretches of rays, by their edges.

    Args:
        vals: The edges' distances, (n_rays, n_edges) or flattened.
        packed_info: For flattened `vals`, each ray's first edge and count.
        ray_indices: For flattened `vals`, the ray of each edge. One of the two is needed.
        is_left: For flattened `vals`, the edges at which an interval starts.
        is_right: Those at which one ends.

    Example:
        >>> rays.RayIntervals(torch.linspace(0, 1, 17).expand(4, 17)).vals.shape
        torch.Size([4, 17])
    """

    vals: Tensor
    packed_info: Tensor | None = None
    ray_indices: Tensor | None = None
    is_left: Tensor | None = None
    is_right: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """That of `vals`."""
        return self.vals.device
