"""Skips empty space with grids of occupied cells, as instant-ngp does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fusefield.rays.grid import checked, march
from fusefield.rays.samples import Samples
from fusefield.rays.volrend import (
    check_like_samples,
    render_visibility_from_alpha,
    render_visibility_from_density,
)

_CELLS_AT_ONCE = 2**19
_INFINITE_OCCUPANCY = 1e4  # infinity would never decay

SampleFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class OccGridEstimator(nn.Module):
    """Nested grids that know where a field is empty. Their state dict is nerfacc's.

    `occs` holds each cell's occupancy, or -1 for a cell that stays empty, and `binaries`
    (levels, x, y, z) marks the cells that get samples. None does before the first update.

    Args:
        roi_aabb: The innermost box: its lowest corner, and then its highest.
        resolution: The cells along every axis, or along each of the three.
        levels: The number of grids. Each box is twice as wide as the one before.

    Example:
        >>> estimator = rays.OccGridEstimator([-1, -1, -1, 1, 1, 1], resolution=4)
        >>> estimator.update_every_n_steps(0, lambda points: (points[:, 0] > 0.5).float())
        >>> origins, directions = torch.zeros(1, 3), torch.eye(3)[:1]
        >>> estimator.sampling(origins, directions, render_step_size=0.25)[1].tolist()
        [0.5, 0.75]
    """

    DIM = 3
    resolution: Tensor
    aabbs: Tensor
    occs: Tensor
    binaries: Tensor

    def __init__(
        self,
        roi_aabb: Sequence[float] | Tensor,
        resolution: int | Sequence[int] | Tensor = 128,
        levels: int = 1,
    ) -> None:
        super().__init__()
        box = torch.as_tensor(roi_aabb, dtype=torch.float32).detach()
        if box.shape != (6,) or not (box.isfinite().all() and (box[:3] < box[3:]).all()):
            raise ValueError(f"roi_aabb is {box.tolist()}, but must be a low and a high corner")
        sides = torch.as_tensor(resolution, dtype=torch.int32, device=box.device)
        if sides.shape not in ((), (3,)) or sides.min() < 1 or levels < 1:
            raise ValueError(
                f"resolution is {sides.tolist()} and levels {levels}, but both must be positive,"
                " and the first one number or three"
            )
        shape = sides.expand(3).tolist()
        self.levels, self.cells_per_lvl = levels, math.prod(shape)
        centre = ((box[:3] + box[3:]) / 2).repeat(2)
        boxes = [centre + (box - centre) * 2**level for level in range(levels)]
        self.register_buffer("resolution", sides.expand(3).clone())
        self.register_buffer("aabbs", torch.stack(boxes))
        self.register_buffer("occs", box.new_zeros(levels * self.cells_per_lvl))
        self.register_buffer("binaries", box.new_zeros(levels, *shape, dtype=torch.bool))

    @property
    def device(self) -> torch.device:
        """That of the grids."""
        return self.occs.device

    @torch.no_grad()
    def sampling(
        self,
        rays_o: Tensor,
        rays_d: Tensor,
        sigma_fn: SampleFunction | None = None,
        alpha_fn: SampleFunction | None = None,
        near_plane: float = 0.0,
        far_plane: float = 1e10,
        t_min: Tensor | None = None,
        t_max: Tensor | None = None,
        render_step_size: float = 1e-3,
        early_stop_eps: float = 1e-4,
        alpha_thre: float = 0.0,
        stratified: bool = False,
        cone_angle: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The ray, start and end of each sample in an occupied cell. This waits for the GPU.

        Args:
            rays_o: The origins, (n_rays, 3).
            rays_d: The directions, of length one.
            sigma_fn: Gives the densities for (t_starts, t_ends, ray_indices). With it, samples
                that are hidden or transparent are left out.
            alpha_fn: Or else one that gives opacities.
            near_plane: Where the first step starts.
            far_plane: No step has its middle further away.
            t_min: A further near plane for each ray.
            t_max: A further far plane for each ray.
            render_step_size: The length of a step, at least.
            early_stop_eps: A sample that less light reaches is hidden.
            alpha_thre: One whose opacity is below both this and the mean occupancy is transparent.
            stratified: Whether each ray's steps are shifted at random.
            cone_angle: A step that starts at t is at least t times this long.
        """
        planes = near_plane, far_plane, t_min, t_max
        stepping = render_step_size, stratified, cone_angle
        indices, starts, ends, *_ = self.march(rays_o, rays_d, None, *planes, *stepping)
        function = sigma_fn or alpha_fn
        if not (function and len(indices) and (early_stop_eps > 0 or alpha_thre > 0)):
            return indices, starts, ends
        # While a field is still faint everywhere, a fixed threshold would leave it no samples.
        least = min(alpha_thre, float(self.occs.mean())) if alpha_thre > 0 else 0
        amounts = function(starts, ends, indices)
        if sigma_fn:
            is_visible = render_visibility_from_density(
                starts, ends, amounts, None, indices, None, early_stop_eps, least
            )
        else:
            check_like_samples("alphas", amounts, starts)
            is_visible = render_visibility_from_alpha(
                amounts, None, indices, None, early_stop_eps, least
            )
        kept = is_visible.nonzero()[:, 0]
        return indices[kept], starts[kept], ends[kept]

    def march(
        self,
        rays_o: Tensor,
        rays_d: Tensor,
        budget: int | None = None,
        near_plane: float = 0.0,
        far_plane: float = 1e10,
        t_min: Tensor | None = None,
        t_max: Tensor | None = None,
        render_step_size: float = 1e-3,
        stratified: bool = False,
        cone_angle: float = 0.0,
        rays_mask: Tensor | None = None,
    ) -> Samples:
        """The samples in occupied cells, in a fixed shape. `rays.visible` drops hidden ones.

        Args:
            rays_o: The origins, (n_rays, 3).
            rays_d: The directions, of length one.
            budget: The rows of the result. None takes as many as are needed, and waits for the GPU.
            near_plane: Where the first step starts.
            far_plane: No step has its middle further away.
            t_min: A further near plane for each ray.
            t_max: A further far plane for each ray.
            render_step_size: The length of a step, at least.
            stratified: Whether each ray's steps are shifted at random.
            cone_angle: A step that starts at t is at least t times this long.
            rays_mask: Rays that it marks False are left out, at almost no cost.
        """
        near, far = (
            rays_o.new_full(rays_o.shape[:1], plane, dtype=torch.float32)
            for plane in (near_plane, far_plane)
        )
        near = near if t_min is None else near.maximum(t_min)
        far = far if t_max is None else far.minimum(t_max)
        if near_plane == -math.inf and (t_min is None or near.isneginf().any()):
            raise ValueError("a near plane is -inf, but steps are counted from there")
        render_step_size = float(render_step_size)
        if stratified:
            near = near.add(torch.rand_like(near), alpha=render_step_size)
        grids, stepping = (self.binaries, self.aabbs), (render_step_size, cone_angle)
        return march(checked(rays_o, rays_d, *grids, near, far, rays_mask, *stepping), budget)

    def update_every_n_steps(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 0.01,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
        n: int = 16,
    ) -> None:
        """Looks at the field at a random point in some cells. Call it before every step.

        Args:
            step: The number of the training step, from 0.
            occ_eval_fn: Gives the occupancy at points (n, 3), such as density times step size.
            occ_thre: A cell is occupied from this on, or from the mean if that is lower.
            ema_decay: The share of its occupancy that a cell keeps at least, each time it is seen.
            warmup_steps: Until then it looks into all cells. Later it takes a quarter of them at
                random, and up to as many occupied ones.
            n: The steps from one update to the next.
        """
        if not self.training:
            raise RuntimeError("the grids are only updated in training; call train() first")
        if step % n == 0:
            self._update(step, occ_eval_fn, occ_thre, ema_decay, warmup_steps)

    @torch.no_grad()
    def _update(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 0.01,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
    ) -> None:
        for level, occs in enumerate(self.occs.view(self.levels, -1)):
            is_chosen = occs >= 0
            if step >= warmup_steps:
                is_occupied = self.binaries[level].flatten()
                chance = 0.25 + is_occupied * (len(occs) / 4 / is_occupied.sum().clamp(min=1))
                is_chosen &= torch.rand_like(occs) < chance
            for cells in filter(len, is_chosen.nonzero()[:, 0].split(_CELLS_AT_ONCE)):
                places = self._coordinates(cells)
                shares = (places + torch.rand_like(places)) / self.resolution
                found = occ_eval_fn(
                    self.aabbs[level, :3].lerp(self.aabbs[level, 3:], shares.to(self.aabbs))
                )
                if found.numel() != len(cells):
                    raise ValueError(
                        f"occ_eval_fn gave the shape {tuple(found.shape)} for {len(cells)} points,"
                        " but must give one value for each"
                    )
                found = found.flatten().to(occs.dtype).nan_to_num(0, _INFINITE_OCCUPANCY)
                occs[cells] = found.maximum(occs[cells] * ema_decay)
        mean = self.occs.clamp(min=0).sum(dtype=torch.float64) / (self.occs >= 0).sum()
        is_occupied = (self.occs >= mean.float().clamp(max=occ_thre)) & (self.occs > 0)
        self.binaries.copy_(is_occupied.view_as(self.binaries))

    @torch.no_grad()
    def mark_invisible_cells(
        self,
        K: Tensor,
        c2w: Tensor,
        width: int,
        height: int,
        near_plane: float = 0.0,
        chunk: int = 32**3,
    ) -> None:
        """Empties for good the cells that no camera sees, or that are too near to one.

        Args:
            K: The intrinsic matrices, (n_cameras, 3, 3) or one for all.
            c2w: The poses, (n_cameras, 3 or 4, 4). A camera looks along its z, with y down.
            width: Of the pictures, in pixels.
            height: Of the pictures.
            near_plane: Cells at a lower depth within a picture are too near.
            chunk: How many cells are projected at once.
        """
        poses, size = c2w.to(self.aabbs), self.aabbs.new_tensor([width, height])
        projections = poses[:, :3, :3] @ K.to(poses).transpose(1, 2)
        for level, occs in enumerate(self.occs.view(self.levels, -1)):
            for cells in torch.arange(len(occs), device=self.device).split(chunk):
                shares = self._coordinates(cells) / (self.resolution - 1).clamp(min=1)
                points = self.aabbs[level, :3].lerp(self.aabbs[level, 3:], shares.to(self.aabbs))
                pixels, depths = ((points - poses[:, None, :3, 3]) @ projections).split(2, dim=-1)
                pixels, depths = pixels / depths, depths[..., 0]
                is_pictured = ((pixels >= 0) & (pixels < size)).all(-1) & (depths >= 0)
                is_too_near = (is_pictured & (depths < near_plane)).any(0)
                occs[cells] = (is_pictured.any(0) & ~is_too_near).to(occs.dtype) - 1

    def _coordinates(self, cells: Tensor) -> Tensor:
        _, _, n_y, n_z = self.binaries.shape
        return torch.stack([cells // (n_y * n_z), cells // n_z % n_y, cells % n_z], dim=1).float()
