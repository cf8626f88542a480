"""Flattened samples within a budget: packing them, dropping hidden ones, and adding them up.

`scan` is `recurrence`, or a quicker one with its results.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.base.tensors import first_rows
from fusefield.reference.scans import recurrence

# Opaque over any step, and yet finite in products and sums, which keeps gradients finite.
MAX_DENSITY = 1e25

Packed = tuple[Tensor, ...]  # the members of `rays.Samples`
Scan = Callable[..., tuple[Tensor, Tensor]]


def new_samples(like: Tensor, n_rays: int, budget: int) -> Packed:
    shapes = (budget,), (budget,), (budget,), (budget, 3), (n_rays, 2), (), (n_rays,)
    dtypes = torch.long, *[torch.float32] * 3, torch.long, torch.long, torch.bool
    return tuple(like.new_empty(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True))


def pack(
    counts: Tensor, rows: list[Tensor], is_wanted: Tensor | None, budget: int | None
) -> Packed:
    """`rows` are the ray indices, starts, ends and positions of all samples."""
    ends = counts.cumsum(0)
    budget = len(rows[0]) if budget is None else budget * bool(len(counts))
    fits = ends <= budget
    count = (counts * fits).sum()
    info = torch.stack([(ends - counts).minimum(count), counts * fits], dim=1)
    n, fillers = int(count), (len(counts) - 1, 0, 0, 0)
    rows = [
        pad(each[:n], (0, 0) * (each.ndim - 1) + (0, budget - n), value=filler)
        for each, filler in zip(rows, fillers, strict=True)
    ]
    return *rows, info, count, fits if is_wanted is None else fits & is_wanted


class _Along:
    """Sums over the other samples of a ray."""

    def __init__(self, ray_indices: Tensor, packed_info: Tensor, scan: Scan) -> None:
        self._scan, self.count = scan, packed_info[-1:].sum()
        numbers = torch.arange(ray_indices.shape[0], device=ray_indices.device)
        self._is_first = (ray_indices != ray_indices.roll(1)) | (numbers == 0)

    def before(self, terms: Tensor) -> Tensor:
        return self._scan(terms, None, self._is_first, False)[1]

    def after(self, terms: Tensor) -> Tensor:
        return self._scan(terms, None, self._is_first, True)[1]

    def thickness(self, sigmas: Tensor, t_starts: Tensor, t_ends: Tensor) -> Tensor:
        return first_rows(sigmas, self.count).clamp(max=MAX_DENSITY) * (t_ends - t_starts)

    def to_earlier(self, weights: Tensor, places: Tensor) -> Tensor:
        """The weighted distances to the samples before, gap by gap, which keeps their digits."""
        gaps = self.before(weights) * (places - places.roll(1))
        return self.before(gaps) + gaps

    def to_later(self, weights: Tensor, places: Tensor) -> Tensor:
        gaps = self.after(weights) * (places.roll(-1) - places)
        return self.after(gaps) + gaps


def visible(
    sigmas: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    positions: Tensor,
    ray_indices: Tensor,
    packed_info: Tensor,
    is_whole: Tensor,
    least_light: float,
    budget: int | None,
    scan: Scan = recurrence,
) -> Packed:
    along = _Along(ray_indices, packed_info, scan)
    lights = along.before(along.thickness(sigmas, t_starts, t_ends)).neg().exp()
    is_dark = (lights < least_light).float()
    kept = (along.before(is_dark) + is_dark == 0)[: int(along.count)].nonzero()[:, 0]
    rows = [each.index_select(0, kept) for each in (ray_indices, t_starts, t_ends, positions)]
    return pack(rows[0].bincount(minlength=len(is_whole)), rows, is_whole, budget)


def composite(
    sigmas: Tensor,
    values: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    s_starts: Tensor,
    s_ends: Tensor,
    ray_indices: Tensor,
    packed_info: Tensor,
    scan: Scan = recurrence,
) -> tuple[Tensor, Tensor]:
    """For each ray the weighted sums of the values, of ones and of the distances, and then the
    distortion, which is measured in `s`. Also returns the light that reaches each sample.
    """
    along = _Along(ray_indices, packed_info, scan)
    thickness = along.thickness(sigmas, t_starts, t_ends)
    lights = along.before(thickness).neg().exp()
    weights = lights * -torch.expm1(-thickness)
    to_earlier = along.to_earlier(weights, (s_starts + s_ends) / 2)
    spread = 2 * to_earlier + weights * (s_ends - s_starts) / 3
    others = torch.stack([torch.ones_like(weights), (t_starts + t_ends) / 2, spread], dim=1)
    terms = first_rows(torch.cat([values, others], dim=1), along.count) * weights[:, None]
    return add_by_ray(terms, ray_indices, packed_info.shape[0]), lights


def composite_gradients(
    upstream: Tensor,
    lights: Tensor,
    sigmas: Tensor,
    values: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    s_starts: Tensor,
    s_ends: Tensor,
    ray_indices: Tensor,
    packed_info: Tensor,
    scan: Scan = recurrence,
) -> tuple[Tensor]:
    """For each sample those of its values, and then that of its density."""
    along = _Along(ray_indices, packed_info, scan)
    thickness, places = along.thickness(sigmas, t_starts, t_ends), (s_starts + s_ends) / 2
    lights, values = first_rows(lights, along.count), first_rows(values, along.count)
    weights = lights * -torch.expm1(-thickness)
    upstream = first_rows(upstream.index_select(0, ray_indices), along.count)
    of_values, (of_opacity, of_depth, of_distortion) = upstream[:, :-3], upstream[:, -3:].unbind(1)
    to_all = along.to_earlier(weights, places) + along.to_later(weights, places)
    of_weights = (of_values * values).sum(1) + of_opacity + of_depth * (t_starts + t_ends) / 2
    of_weights = of_weights + of_distortion * 2 * (to_all + weights * (s_ends - s_starts) / 3)
    of_thickness = of_weights * lights * thickness.neg().exp() - along.after(of_weights * weights)
    of_sigmas = (of_thickness * (t_ends - t_starts)).masked_fill(sigmas > MAX_DENSITY, 0)
    return (torch.cat([of_values * weights[:, None], of_sigmas[:, None]], dim=1),)


def add_by_ray(terms: Tensor, ray_indices: Tensor, n_rays: int) -> Tensor:
    sums, indices = terms.new_zeros(n_rays, terms.shape[-1]), ray_indices.long()
    # Each of the two adds in a fixed order on that device only.
    if terms.is_cuda:
        return sums.index_put((indices,), terms, accumulate=True)
    return sums.scatter_add(0, indices[:, None].expand_as(terms).contiguous(), terms)
