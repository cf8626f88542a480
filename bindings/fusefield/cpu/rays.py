"""Scans and marching in native code. All take the reference's arguments, which must be checked."""

from functools import partial

import torch
from torch import Tensor

from fusefield._native import CpuMarch, cpu_recurrence
from fusefield.base.tensors import address_of, as_dense
from fusefield.cpu.borrowed import thread_count
from fusefield.reference import rays, samples
from fusefield.reference.rays import Steps


def recurrence(
    terms: Tensor, factors: Tensor | None, is_first: Tensor, backwards: bool
) -> tuple[Tensor, Tensor]:
    terms, is_first = as_dense(terms), is_first.contiguous()
    factors = None if factors is None else as_dense(factors)
    results, before = torch.empty_like(terms), torch.empty_like(terms)
    inputs = _addresses(terms, factors, is_first)
    cpu_recurrence(inputs, len(terms), backwards, _addresses(results, before))
    return results, before


def _follow(
    origins: Tensor,
    directions: Tensor,
    binaries: Tensor,
    boxes: Tensor,
    steps: Steps,
    n_steps: Tensor,
    limit: int,
) -> tuple[Tensor, Tensor, Tensor]:
    held = [t.contiguous() for t in (origins, directions, binaries, boxes, steps.starts, n_steps)]
    native = CpuMarch(
        _addresses(*held),
        binaries.shape,
        steps.size,
        steps.cone_angle,
        len(origins),
        thread_count(),
    )
    counts, n_skipped = n_steps.new_empty(2, len(origins))
    native.count(limit, _addresses(counts, n_skipped))
    places, n_samples = counts.cumsum(0) - counts, int(counts.sum())
    starts, ends = origins.new_empty(n_samples), origins.new_empty(n_samples)
    native.write(_addresses(counts, n_skipped, places, starts, ends))
    return counts, starts, ends


def _addresses(*tensors: Tensor | None) -> list[int]:
    return list(map(address_of, tensors))


march = partial(rays.march, follow=_follow)
visible = partial(samples.visible, scan=recurrence)
composite = partial(samples.composite, scan=recurrence)
composite_gradients = partial(samples.composite_gradients, scan=recurrence)
