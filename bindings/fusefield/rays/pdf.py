"""Searching and resampling along rays."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.rays.data_specs import RayIntervals, RaySamples
from fusefield.rays.pack import pack_info, packed

Distances = RayIntervals | RaySamples


class _Rows(NamedTuple):
    """Flattened samples as a batch, in which a short row repeats its last sample."""

    places: Tensor
    is_used: Tensor

    @staticmethod
    def of(distances: Distances, n_rays: int | None = None) -> _Rows | None:
        """None for samples that are batched already."""
        if distances.vals.ndim > 1:
            return None
        info = distances.packed_info
        if info is None:
            if distances.ray_indices is None:
                raise ValueError("flattened vals need packed_info or ray_indices")
            info = pack_info(distances.ray_indices, n_rays)
        starts, counts = info.long().split(1, dim=1)
        columns = torch.arange(int(pad(counts.flatten(), (0, 1), value=1).max())).to(counts.device)
        return _Rows(starts + columns.minimum(counts - 1).clamp(min=0), columns < counts)

    def gather(self, flattened: Tensor) -> Tensor:
        return pad(flattened, (0, 1))[self.places]  # a last ray without samples points past the end


@torch.no_grad()
def searchsorted(sorted_sequence: Distances, values: Distances) -> tuple[Tensor, Tensor]:
    """For each value, the indices of the entries below and above it on its ray.

    Beyond a ray's last entry these are its last two, and before its first, the first twice.

    Args:
        sorted_sequence: Distances that rise along each ray. The indices count in its `vals`.
        values: The distances to look for, on the same rays. The results have their shape.

    Example:
        >>> edges = rays.RayIntervals(torch.tensor([[0.0, 1.0, 2.0]]))
        >>> [each.item() for each in rays.searchsorted(edges, rays.RaySamples(torch.ones(1, 1)))]
        [1, 2]
    """
    rows = _Rows.of(sorted_sequence, None if values.vals.ndim == 1 else len(values.vals))
    sequence = rows.gather(sorted_sequence.vals) if rows else sorted_sequence.vals
    wanted = _Rows.of(values, len(sequence))
    sought = wanted.gather(values.vals) if wanted else values.vals
    above = torch.searchsorted(sequence.contiguous(), sought.contiguous(), right=True)
    if rows:
        above = above.minimum(rows.is_used.sum(1, keepdim=True) - 1)
    above = above.clamp(0, sequence.shape[-1] - 1)
    both = torch.stack([(above - 1).clamp(min=0), above])
    if rows:
        both += rows.places[:, :1]
    if wanted:
        found, both = both[:, wanted.is_used], both.new_zeros(2, len(values.vals))
        both[:, wanted.places[wanted.is_used]] = found
    return both[0], both[1]


@torch.no_grad()
def importance_sampling(
    intervals: RayIntervals,
    cdfs: Tensor,
    n_intervals_per_ray: Tensor | int,
    stratified: bool = False,
) -> tuple[RayIntervals, RaySamples]:
    """Samples that divide each ray's probability evenly, and intervals that meet halfway between.

    Args:
        intervals: The edges along each ray, batched or flattened.
        cdfs: The probability before each edge. A ray without any gets even samples.
        n_intervals_per_ray: One number gives batched results, and one for each ray flattened ones.
        stratified: Whether each ray's samples are shifted at random.

    Example:
        >>> edges, cdfs = torch.tensor([[0.0, 1.0, 2.0]]), torch.tensor([[0.0, 0.0, 1.0]])
        >>> rays.importance_sampling(rays.RayIntervals(edges), cdfs, 2)[1].vals.tolist()
        [[1.25, 1.75]]
    """
    if cdfs.shape != intervals.vals.shape:
        raise ValueError(
            f"cdfs have the shape {tuple(cdfs.shape)}, but need that of the edges,"
            f" {tuple(intervals.vals.shape)}"
        )
    is_ragged = isinstance(n_intervals_per_ray, Tensor)
    wanted = torch.as_tensor(n_intervals_per_ray) if is_ragged else None
    rows = _Rows.of(intervals, None if wanted is None else len(wanted))
    edges, cdfs = (rows.gather(each) if rows else each for each in (intervals.vals, cdfs))
    if wanted is None:
        longest = int(n_intervals_per_ray)
        if longest < 1:
            raise ValueError(f"n_intervals_per_ray is {longest}, but must be at least 1")
        counts = torch.full_like(edges[..., :1], longest, dtype=torch.long)
    else:
        counts, longest = wanted.long()[:, None], int(pad(wanted, (0, 1), value=1).max())
    samples = _invert(edges, cdfs.to(edges.dtype), counts, longest, stratified)
    borders = _borders(samples, counts, edges[..., :1], edges[..., -1:])
    if wanted is None:
        return RayIntervals(borders), RaySamples(samples)
    columns = torch.arange(longest + 1, device=edges.device)
    is_left, is_edge = columns < counts, (columns <= counts) & (counts > 0)
    n_edges, n_samples = is_edge.sum(1), counts[:, 0]
    sides = is_left[is_edge], (columns > 0).expand_as(is_edge)[is_edge]
    return (
        RayIntervals(borders[is_edge], packed(n_edges), torch.repeat_interleave(n_edges), *sides),
        RaySamples(samples[is_left[:, :-1]], packed(n_samples), torch.repeat_interleave(n_samples)),
    )


def _invert(edges: Tensor, cdfs: Tensor, counts: Tensor, longest: int, stratified: bool) -> Tensor:
    cdfs = cdfs.where(cdfs[..., -1:] > cdfs[..., :1], edges).contiguous()
    shifts = torch.rand_like(cdfs[..., :1]) if stratified else 0.5
    numbers = torch.arange(longest, device=edges.device, dtype=edges.dtype)
    shares = ((numbers + shifts) / counts.clamp(min=1)).clamp(max=1)
    sought = cdfs[..., :1].lerp(cdfs[..., -1:], shares)
    above = torch.searchsorted(cdfs, sought, right=True).clamp(max=cdfs.shape[-1] - 1)
    below = (above - 1).clamp(min=0)
    low, high = cdfs.gather(-1, below), cdfs.gather(-1, above)
    within = ((sought - low) / (high - low)).nan_to_num(0.5).clamp(0, 1)
    return edges.gather(-1, below).lerp(edges.gather(-1, above), within)


def _borders(samples: Tensor, counts: Tensor, nearest: Tensor, furthest: Tensor) -> Tensor:
    """The outermost reach as far beyond their samples as the next ones do within."""
    borders = torch.cat([nearest, (samples[..., 1:] + samples[..., :-1]) / 2, furthest], dim=-1)
    last = (counts - 1).clamp(min=0)
    start = (2 * samples[..., :1] - borders[..., 1:2]).maximum(nearest).where(counts > 1, nearest)
    end = (2 * samples.gather(-1, last) - borders.gather(-1, last)).minimum(furthest)
    borders = torch.cat([start, borders[..., 1:]], dim=-1)
    return borders.scatter(-1, last + 1, end.where(counts > 1, furthest))
