"""Rays against boxes, and through the occupancy grids within them."""

import math

import torch
from torch import Tensor

from fusefield import backend
from fusefield.base.tracing import uncompiled
from fusefield.cpu import rays as cpu
from fusefield.rays.data_specs import RayIntervals, RaySamples
from fusefield.rays.pack import packed
from fusefield.reference import rays as reference

_MAX_STEPS = 2**24  # float32 cannot tell more apart
_MARCH = backend.Implementations(reference.march, cpu=cpu.march)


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
    walls = (aabbs.reshape(-1, 2, 3) - rays_o[:, None, None]) / rays_d[:, None, None]
    # NaN comes from a ray that runs within a wall, which then does not limit it.
    is_free = walls.isnan().any(2) & (rays_d[:, None] == 0) & rays_o[:, None].isfinite()
    first, second = walls.unbind(2)
    enters = torch.minimum(first, second).masked_fill(is_free, -math.inf).amax(-1)
    leaves = torch.maximum(first, second).masked_fill(is_free, math.inf).amin(-1)
    hits = (leaves > enters) & (leaves > 0) & leaves.isfinite()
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
    far = far if rays_mask is None else far.where(rays_mask, near)
    limit = traverse_steps_limit if (traverse_steps_limit or 0) > 0 else None
    counts, starts, ends, stops = march(
        rays_o, rays_d, binaries, aabbs, near, far, step_size, cone_angle, limit
    )
    indices, is_valid = torch.repeat_interleave(counts), torch.ones_like(starts, dtype=torch.bool)
    is_left = torch.stack([is_valid, ~is_valid], dim=1).flatten()
    edges = torch.stack([starts, ends], dim=1).flatten()
    intervals = RayIntervals(
        edges, packed(2 * counts), indices.repeat_interleave(2), is_left, ~is_left
    )
    return intervals, RaySamples((starts + ends) / 2, packed(counts), indices, is_valid), stops


@uncompiled
@torch.no_grad()
def march(
    origins: Tensor,
    directions: Tensor,
    binaries: Tensor,
    boxes: Tensor,
    near: Tensor,
    far: Tensor,
    step_size: float,
    cone_angle: float,
    limit: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each ray's count of samples, their starts and ends, and where each ray has stopped."""
    _check_march(origins, binaries, boxes, near, far, step_size, cone_angle)
    origins, directions, boxes = origins.float(), directions.float(), boxes.float()
    enters, leaves, hits = ray_aabb_intersect(origins, directions, boxes)
    near = near.double()
    enter = enters.amin(1).maximum(near)
    leave = leaves.masked_fill(~hits, -math.inf).amax(1).double().minimum(far)
    crosses = leave > enter
    steps = reference.Steps(near.where(crosses, 0), float(step_size), float(cone_angle))
    first, last = (steps.number_at(each.where(crosses, 0)) for each in (enter, leave))
    start, *last_edges = steps.edge(torch.stack([first, last, last + 1], dim=1)).unbind(1)
    n_steps = (last - first + (sum(last_edges) / 2 < leave)).where(crosses, 0)
    if (n_steps > _MAX_STEPS).any():
        raise ValueError(
            f"a ray would take {n_steps.max():.3g} steps of {step_size:g}; take longer steps, and"
            " give directions of length one"
        )
    implementation = backend.choose(_MARCH, origins.device, origins.dtype)
    steps, limit = steps._replace(starts=start), limit or _MAX_STEPS + 1
    counts, starts, ends = implementation(
        origins, directions, binaries, boxes, steps, n_steps.long(), limit
    )
    stops = leave.where(crosses, near).float()
    is_cut_short = counts == limit
    stops[is_cut_short] = ends[counts.cumsum(0)[is_cut_short] - 1]
    return counts, starts, ends, stops


def _check_shapes(origins: Tensor, directions: Tensor, boxes: Tensor) -> None:
    if origins.shape[1:] != (3,) or directions.shape != origins.shape:
        raise ValueError(
            f"rays_o and rays_d have the shapes {tuple(origins.shape)} and"
            f" {tuple(directions.shape)}, but both need (n_rays, 3)"
        )
    if boxes.shape[1:] != (6,):
        raise ValueError(f"aabbs have the shape {tuple(boxes.shape)}, but need (n_boxes, 6)")


def _check_march(
    origins: Tensor,
    binaries: Tensor,
    boxes: Tensor,
    near: Tensor,
    far: Tensor,
    step_size: float,
    cone_angle: float,
) -> None:
    if binaries.dtype != torch.bool or binaries.ndim != 4 or not 0 < len(binaries) == len(boxes):
        raise ValueError(
            f"binaries are {binaries.dtype} of shape {tuple(binaries.shape)}, but must be"
            f" torch.bool of shape ({len(boxes)}, x, y, z), with a grid for each box"
        )
    if binaries.device != origins.device or boxes.device != origins.device:
        raise ValueError(f"the rays are on {origins.device}, but the grids on {binaries.device}")
    if near.shape != origins.shape[:1] or far.shape != near.shape:
        raise ValueError(f"near and far planes need one distance for each of {len(origins)} rays")
    if near.isneginf().any():
        raise ValueError("a near plane is -inf, but steps are counted from there")
    if not (0 < step_size < math.inf and 0 <= cone_angle < math.inf):
        raise ValueError(
            f"the step size is {step_size} and cone_angle {cone_angle}, but the first must be"
            " positive, and the second at least 0"
        )
