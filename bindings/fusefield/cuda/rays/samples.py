"""Finding samples along rays, and adding them up."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fusefield.base.tensors import as_dense
from fusefield.cuda.device import Device
from fusefield.cuda.launch import ceil_div, template
from fusefield.cuda.planning.single import launch
from fusefield.reference import rays as reference
from fusefield.reference.samples import Packed, new_samples

_MAX_BOXES = 32  # one for each lane
_ENDLESS = 2**36


def recurrence(
    gpu: Device, terms: Tensor, factors: Tensor | None, is_first: Tensor, backwards: bool
) -> tuple[Tensor, Tensor]:
    n, factors = len(terms), None if factors is None else as_dense(factors)
    given = dict(terms=as_dense(terms), factors=factors, is_first=is_first.contiguous())
    runs, results, before = (terms.new_empty(size) for size in (3 * ceil_div(n, 32), n, n))
    arguments = dict(**given, n=n, backwards=backwards, runs=runs, results=results, before=before)
    launch(gpu, "recurrence", template("Recurrence", False), n, **arguments)
    launch(gpu, "recurrence", "JoinRuns", ceil_div(n, 32), runs=runs, n=ceil_div(n, 32))
    launch(gpu, "recurrence", template("Recurrence", True), n, **arguments)
    return results, before


def stepping(size: float, cone_angle: float) -> dict[str, float]:
    """A `Stepping`."""
    growth = math.log1p(cone_angle) / math.log(2)
    return dict(size=float(size), cone_angle=float(cone_angle), log_growth=growth)


def march(gpu: Device, rays: reference.March, limit: int, budget: int | None) -> Packed:
    n_rays = len(rays.origins)
    if len(rays.boxes) > _MAX_BOXES:
        return reference.march(rays, limit, budget)
    names = "origins", "directions", "near", "far", "binaries", "boxes"
    given: dict[str, Any] = {name: getattr(rays, name).contiguous() for name in names}
    given |= zip(("n_boxes", "n_x", "n_y", "n_z"), rays.binaries.shape, strict=True)
    given["stepping"] = stepping(rays.step_size, rays.cone_angle)
    is_wanted = None if rays.is_wanted is None else rays.is_wanted.contiguous()
    dtypes = torch.long, torch.bool, torch.int
    counts, is_taken, firsts = (rays.near.new_empty(n_rays, dtype=each) for each in dtypes)
    # With a budget no error can be raised, so an endless ray is only left out.
    sizes = dict(n_rays=n_rays, limit=limit, endless=_ENDLESS * (budget is None))
    results = dict(counts=counts, is_taken=is_taken, firsts=firsts)
    launch(
        gpu,
        "march",
        "CountSteps",
        32 * n_rays,
        march=given,
        is_wanted=is_wanted,
        **sizes,
        **results,
    )
    ends = counts.cumsum(0)
    budget = int(ends[-1]) if budget is None else budget
    if budget >= _ENDLESS:
        raise reference.too_many_steps(rays.step_size)
    return _pack(gpu, "march", "WriteSteps", ends, is_taken, budget, march=given, firsts=firsts)


def visible(
    gpu: Device,
    sigmas: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    positions: Tensor,
    ray_indices: Tensor,
    packed_info: Tensor,
    is_whole: Tensor,
    least_light: float,
    budget: int | None,
) -> Packed:
    samples = _segments(sigmas, t_starts, t_ends, packed_info)
    counts = packed_info.new_empty(len(packed_info))
    arguments = dict(samples=samples, counts=counts, least_light=float(least_light))
    launch(gpu, "visible", "CountVisible", 32 * len(counts), **arguments)
    ends = counts.cumsum(0)
    packing = ends, is_whole.contiguous(), int(ends[-1]) if budget is None else budget
    return _pack(
        gpu, "visible", "CopyVisible", *packing, samples=samples, positions=positions.contiguous()
    )


def composite(gpu: Device, *shaded: Tensor) -> tuple[Tensor, Tensor]:
    sigmas, values, *_, packed_info = shaded
    n_rays, n_channels = len(packed_info), values.shape[1]
    results, lights = sigmas.new_empty(n_rays, n_channels + 3), sigmas.new_empty(len(sigmas))
    arguments = dict(rays=_shaded(*shaded), results=results, lights=lights)
    launch(gpu, "composite", template("Composite", n_channels), 32 * n_rays, **arguments)
    return results, lights


def composite_gradients(
    gpu: Device, upstream: Tensor, lights: Tensor, *shaded: Tensor
) -> tuple[Tensor]:
    n_channels = upstream.shape[1] - 3
    gradients = lights.new_empty(len(lights), n_channels + 1)
    given = dict(rays=_shaded(*shaded), upstream=as_dense(upstream), lights=lights)
    n_threads = _with_spare_warps(len(upstream), len(lights))
    kernel = template("CompositeGradients", n_channels)
    launch(gpu, "composite", kernel, n_threads, **given, gradients=gradients)
    return (gradients,)


def _with_spare_warps(n_rays: int, n_rows: int) -> int:
    """The threads of a launch whose last warps clear the unused rows."""
    return 32 * (n_rays + 1 + n_rows // 512)


def _pack(
    gpu: Device,
    file: str,
    kernel: str,
    ends: Tensor,
    is_wanted: Tensor,
    budget: int,
    **arguments: Any,
) -> Packed:
    samples = new_samples(ends, len(ends), budget)
    given = dict(ends=ends, is_wanted=is_wanted, n_rays=len(ends), budget=budget)
    names = "ray_indices", "t_starts", "t_ends", "positions", "packed_info", "count", "is_whole"
    packing = given | dict(zip(names, samples, strict=True))
    launch(gpu, file, kernel, _with_spare_warps(len(ends), budget), **arguments, packing=packing)
    return samples


def _segments(
    sigmas: Tensor, t_starts: Tensor, t_ends: Tensor, packed_info: Tensor
) -> dict[str, Any]:
    given = dict(t_starts=t_starts, t_ends=t_ends, sigmas=sigmas, packed_info=packed_info)
    return _contiguous(given) | dict(n_rays=len(packed_info), n_rows=len(sigmas))


def _shaded(*shaded: Tensor) -> dict[str, Any]:
    sigmas, values, t_starts, t_ends, s_starts, s_ends, _, packed_info = shaded
    others = _contiguous(dict(values=values, s_starts=s_starts, s_ends=s_ends))
    return dict(samples=_segments(sigmas, t_starts, t_ends, packed_info), **others)


def _contiguous(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: as_dense(each, each.dtype) for name, each in tensors.items()}
