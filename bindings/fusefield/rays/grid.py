"""Rays against boxes, and through the occupancy grids within them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield import backend
from fusefield.autodiff.operation import define_operator
from fusefield.base.tracing import HAS_OPERATORS, is_building_a_graph, uncompiled
from fusefield.cpu import rays as cpu
from fusefield.cuda.rays import samples as cuda
from fusefield.rays.data_specs import RayIntervals, RaySamples
from fusefield.rays.pack import packed
from fusefield.rays.samples import SAMPLES_SCHEMA, Samples, check_budget
from fusefield.reference import rays as reference
from fusefield.reference.rays import MAX_STEPS, March
from fusefield.reference.samples import Packed, new_samples

_MARCH = backend.Implementations(reference.march, cuda.march, cpu.march)


@torch.no_grad()
def ray_aabb_intersect(
    rays_o: Tensor,
    rays_d: Tensor,
    aabbs: Tensor,
    near_plane: float = -math.inf,
    far_plane: float = math.inf,
    miss_value: float = math.inf,
) -> tuple[Tensor, Tensor, Tensor]:
    """Where each ray enters and leaves each box, and whether it hits it, all (n_rays, n_boxes).

    Args:
        rays_o: The origins, (n_rays, 3). A box that lies behind one is missed.
        rays_d: The directions, of length one.
        aabbs: (n_boxes, 6), each box's lowest corner and then its highest.
        near_plane: Smaller distances become this.
        far_plane: Larger distances become this.
        miss_value: Both distances of a miss.

    Example:
        >>> box, along_x = torch.tensor([[1.0, -1, -1, 3, 1, 1]]), torch.eye(3)[:1]
        >>> [each.item() for each in rays.ray_aabb_intersect(torch.zeros(1, 3), along_x, box)]
        [1.0, 3.0, True]
    """
    _check_shapes(rays_o, rays_d, aabbs)
    enters, leaves, hits = reference.intersect(rays_o, rays_d, aabbs)
    enters, leaves = (
        t.clamp(near_plane, far_plane).where(hits, miss_value) for t in (enters, leaves)
    )
    return enters, leaves, hits


def traverse_grids(
    rays_o: Tensor,
    rays_d: Tensor,
    binaries: Tensor,
    aabbs: Tensor,
    near_planes: Tensor | None = None,
    far_planes: Tensor | None = None,
    step_size: float = 1e-3,
    cone_angle: float = 0.0,
    traverse_steps_limit: int | None = None,
    over_allocate: bool = False,
    rays_mask: Tensor | None = None,
    t_sorted: Tensor | None = None,
    t_indices: Tensor | None = None,
    hits: Tensor | None = None,
) -> tuple[RayIntervals, RaySamples, Tensor]:
    """The steps of each ray whose middles lie in occupied cells, and where each ray has stopped.

    The intervals and their middles are flattened. Passing the last result as `near_planes` carries
    on. This waits for the GPU.

    Args:
        rays_o: The origins, (n_rays, 3).
        rays_d: The directions, of length one.
        binaries: Which cells are occupied, (n_grids, x, y, z).
        aabbs: The grids' boxes, (n_grids, 6). The first that holds a point decides.
        near_planes: Where each ray's first step starts; by default at 0.
        far_planes: No step of that ray has its middle further away.
        step_size: The length of a step, at least.
        cone_angle: A step that starts at t is at least t times this long.
        traverse_steps_limit: The most samples of a ray.
        over_allocate: Not needed.
        rays_mask: The rays that get samples; by default all.
        t_sorted: Not needed.
        t_indices: Not needed.
        hits: Not needed.

    Example:
        >>> box, along_x = torch.tensor([[1.0, -1, -1, 3, 1, 1]]), torch.eye(3)[:1]
        >>> cells = torch.tensor([False, True]).view(1, 2, 1, 1)
        >>> found = rays.traverse_grids(torch.zeros(1, 3), along_x, cells, box, step_size=0.5)
        >>> found[1].vals.tolist()
        [2.25, 2.75]
    """
    near = rays_o.new_zeros(len(rays_o)) if near_planes is None else near_planes
    far = torch.full_like(near, math.inf) if far_planes is None else far_planes
    if near.isneginf().any():
        raise ValueError("a near plane is -inf, but steps are counted from there")
    limit = traverse_steps_limit if (traverse_steps_limit or 0) > 0 else None
    rays = checked(rays_o, rays_d, binaries, aabbs, near, far, rays_mask, step_size, cone_angle)
    indices, starts, ends, _, info, *_ = march(rays, limit=limit)
    counts, is_valid = info[:, 1], torch.ones_like(starts, dtype=torch.bool)
    _, leave, crosses = rays.spans()
    stops = leave.where(crosses, rays.near)
    if limit:
        stops = pad(ends, (1, 0))[info.sum(1)].where(counts == limit, stops)
    is_left = torch.stack([is_valid, ~is_valid], dim=1).flatten()
    edges = torch.stack([starts, ends], dim=1).flatten()
    intervals = RayIntervals(
        edges, packed(2 * counts), indices.repeat_interleave(2), is_left, ~is_left
    )
    return intervals, RaySamples((starts + ends) / 2, info, indices, is_valid), stops


def march(rays: March, budget: int | None = None, limit: int | None = None) -> Samples:
    check_budget(budget)
    limit = min(limit or MAX_STEPS, MAX_STEPS)
    if HAS_OPERATORS and budget is not None and is_building_a_graph():
        return Samples(*torch.ops.fusefield.march(*rays, limit, budget))
    return Samples(*_march(*rays, limit, budget))


@uncompiled
def _march(*arguments: Any) -> Packed:
    rays, device = March(*arguments[:-2]), arguments[0].device
    implementation = backend.choose(_MARCH, device, torch.float32)
    found: Packed = (implementation if len(rays.origins) else reference.march)(
        rays, *arguments[-2:]
    )
    return found


def _march_shapes(origins: Tensor, *others: Any) -> Packed:
    return new_samples(origins, origins.shape[0], others[-1] if origins.shape[0] else 0)


def _check_shapes(origins: Tensor, directions: Tensor, boxes: Tensor) -> None:
    if origins.shape[1:] != (3,) or directions.shape != origins.shape:
        raise ValueError(
            f"rays_o and rays_d have the shapes {tuple(origins.shape)} and"
            f" {tuple(directions.shape)}, but both need (n_rays, 3)"
        )
    if boxes.shape[1:] != (6,):
        raise ValueError(f"aabbs have the shape {tuple(boxes.shape)}, but need (n_boxes, 6)")


def checked(
    origins: Tensor,
    directions: Tensor,
    binaries: Tensor,
    boxes: Tensor,
    near: Tensor,
    far: Tensor,
    mask: Tensor | None,
    step_size: float,
    cone_angle: float,
) -> March:
    _check_shapes(origins, directions, boxes)
    if binaries.dtype != torch.bool or binaries.ndim != 4 or not 0 < len(binaries) == len(boxes):
        raise ValueError(
            f"binaries are {binaries.dtype} of shape {tuple(binaries.shape)}, but must be"
            f" torch.bool of shape ({len(boxes)}, x, y, z), with a grid for each box"
        )
    for each in (binaries, boxes, directions, near, far, origins if mask is None else mask):
        if each.device != origins.device:
            raise ValueError(
                f"the rays are on {origins.device}, but a grid, plane or mask on {each.device}"
            )
    if near.shape != origins.shape[:1] or far.shape != near.shape:
        raise ValueError(f"near and far planes need one distance for each of {len(origins)} rays")
    if mask is not None and (mask.shape != near.shape or mask.dtype != torch.bool):
        raise ValueError(f"rays_mask needs one torch.bool for each of {len(origins)} rays")
    if not (0 < step_size < math.inf and 0 <= cone_angle < math.inf):
        raise ValueError(
            f"the step size is {step_size} and cone_angle {cone_angle}, but the first must be"
            " positive, and the second at least 0"
        )
    origins, directions, boxes, near, far = (
        each.detach().float() for each in (origins, directions, boxes, near, far)
    )
    return March(origins, directions, binaries, boxes, near, far, mask, step_size, cone_angle)


if HAS_OPERATORS:
    define_operator(
        "march",
        "(Tensor origins, Tensor directions, Tensor binaries, Tensor boxes, Tensor near,"
        " Tensor far, Tensor? is_wanted, float step_size, float cone_angle, int limit,"
        f" SymInt budget) -> {SAMPLES_SCHEMA}",
        _march,
        _march_shapes,
    )
