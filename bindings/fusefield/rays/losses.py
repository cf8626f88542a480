"""Losses on how a ray's weights are spread."""

from torch import Tensor

from fusefield.rays.scan import exclusive_sum
from fusefield.rays.volrend import accumulate_along_rays


def distortion(
    weights: Tensor, t_starts: Tensor, t_ends: Tensor, ray_indices: Tensor, n_rays: int
) -> Tensor:
    """Mip-NeRF 360's loss (n_rays, 1): the weighted distance between all pairs of a ray's points.

    Args:
        weights: Of the flattened samples, which each ray has from near to far.
        t_starts: Where each sample starts.
        t_ends: Where it ends.
        ray_indices: Its ray.
        n_rays: The number of rays.

    Example:
        >>> t = torch.tensor([0.0, 4.0])
        >>> rays.distortion(torch.full((2,), 0.5), t, t, torch.tensor([0, 0]), 1).tolist()
        [[2.0]]
    """
    middles = (t_starts + t_ends) / 2
    # Summed gap by gap, since far along a ray a difference of two sums would lose its digits.
    weight_before = exclusive_sum(weights, indices=ray_indices)
    across_gaps = weight_before * (middles - middles.roll(1))
    to_earlier = exclusive_sum(across_gaps, indices=ray_indices) + across_gaps
    within = weights * (t_ends - t_starts) / 3
    return accumulate_along_rays(weights * (2 * to_earlier + within), None, ray_indices, n_rays)
