"""Places samples where small proposal networks expect a surface, as Mip-NeRF 360 does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fusefield.rays.data_specs import RayIntervals
from fusefield.rays.pdf import importance_sampling, searchsorted
from fusefield.rays.volrend import render_transmittance_from_density

_LEAST_WEIGHT = 1e-7


class PropNetEstimator(nn.Module):
    """Draws batched samples through proposal networks, and trains those to bound the field.

    Args:
        optimizer: That of the proposal networks, for `update_every_n_steps`.
        scheduler: That of its learning rate.

    Example:
        >>> def wall(t_starts, t_ends):
        ...     return 100.0 * (t_starts >= 3)
        >>> starts, ends = rays.PropNetEstimator().sampling([wall], [8], 4, 1, 0.0, 4.0, "uniform")
        >>> starts.tolist()
        [[3.0, 3.125, 3.25, 3.375]]
    """

    _on_device: Tensor

    def __init__(
        self, optimizer: torch.optim.Optimizer | None = None, scheduler: Any = None
    ) -> None:
        super().__init__()
        self.optimizer, self.scheduler = optimizer, scheduler
        self.prop_cache: list[tuple[RayIntervals, Tensor | None]] = []
        self.register_buffer("_on_device", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """Where samples are drawn. Change it with `to`."""
        return self._on_device.device

    def sampling(
        self,
        prop_sigma_fns: Sequence[Callable[[Tensor, Tensor], Tensor]],
        prop_samples: Sequence[int],
        num_samples: int,
        n_rays: int,
        near_plane: float,
        far_plane: float,
        sampling_type: Literal["uniform", "lindisp"] = "lindisp",
        stratified: bool = False,
        requires_grad: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The starts and ends of the samples, each (n_rays, num_samples).

        Args:
            prop_sigma_fns: Each gives densities for (t_starts, t_ends), and guides the next.
            prop_samples: How many samples of a ray each of them gets.
            num_samples: How many are returned.
            n_rays: The number of rays.
            near_plane: The least distance.
            far_plane: The largest.
            sampling_type: Whether the first samples are even in distance or in its inverse.
            stratified: Whether each ray's samples are shifted at random.
            requires_grad: Whether to keep what `compute_loss` needs.
        """
        if len(prop_sigma_fns) != len(prop_samples):
            raise ValueError("prop_samples needs one count for each of prop_sigma_fns")
        stretch = _stretching(sampling_type, near_plane, far_plane)
        cdfs = torch.arange(2.0, device=self.device).expand(n_rays, 2)
        intervals, cache = RayIntervals(cdfs), list[tuple[RayIntervals, Tensor | None]]()
        for function, count in zip(prop_sigma_fns, prop_samples, strict=True):
            intervals, _ = importance_sampling(intervals, cdfs, count, stratified)
            starts, ends = stretch(intervals.vals)
            with torch.set_grad_enabled(requires_grad):
                trans, _ = render_transmittance_from_density(starts, ends, function(starts, ends))
                cdfs = _cdfs_of(trans)
            cache.append((intervals, cdfs))
        intervals, _ = importance_sampling(intervals, cdfs, num_samples, stratified)
        if requires_grad:
            self.prop_cache = [*cache, (intervals, None)]
        return stretch(intervals.vals)

    @torch.enable_grad()
    def compute_loss(self, trans: Tensor, loss_scaler: float = 1.0) -> Tensor:
        """How far the proposals fell short of the field, in the last `sampling` with a gradient.

        Args:
            trans: The field's transmittance at those samples. It gets no gradient.
            loss_scaler: A factor on the loss.
        """
        cache, self.prop_cache = self.prop_cache, []
        loss, weights = trans.new_zeros(()), _cdfs_of(trans.detach()).diff(dim=-1)
        for intervals, cdfs in cache[:-1]:
            assert cdfs is not None
            below, above = searchsorted(intervals, cache[-1][0])
            bounds = cdfs.gather(-1, above[..., 1:]) - cdfs.gather(-1, below[..., :-1])
            excess = (weights - bounds).clamp(min=0).square() / (weights + _LEAST_WEIGHT)
            loss = loss + excess.sum() / max(excess.numel(), 1)
        return loss * loss_scaler

    @torch.enable_grad()
    def update_every_n_steps(
        self, trans: Tensor, requires_grad: bool = False, loss_scaler: float = 1.0
    ) -> float:
        """Trains the proposal networks once, and returns their loss. Call it after every step.

        Args:
            trans: The field's transmittance at the last samples.
            requires_grad: As in the last `sampling`. If False, only the scheduler advances.
            loss_scaler: A factor on the loss.
        """
        value = 0.0
        if requires_grad:
            if self.optimizer is None or not self.prop_cache:
                raise RuntimeError("an update needs an optimizer, and sampling with requires_grad")
            loss = self.compute_loss(trans, loss_scaler)
            self.optimizer.zero_grad()
            torch.autograd.backward(loss)
            self.optimizer.step()
            value = loss.item()
        if self.scheduler is not None:
            self.scheduler.step()
        return value


def get_proposal_requires_grad_fn(
    target: float = 5.0, num_steps: int = 1000
) -> Callable[[int], bool]:
    """Tells at which steps to train the proposals. The pauses grow to `target` by `num_steps`."""
    last_update = 0

    def is_due(step: int) -> bool:
        nonlocal last_update
        if step - last_update <= target * min(step / num_steps, 1):
            return False
        last_update = step
        return True

    return is_due


def _cdfs_of(trans: Tensor) -> Tensor:
    """The last sample takes all the light that is left."""
    return 1 - pad(trans, (0, 1))


def _stretching(kind: str, near: float, far: float) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From edges between 0 and 1 to the starts and ends of samples."""
    if kind not in ("uniform", "lindisp"):
        raise ValueError(f"sampling_type is {kind!r}, but must be 'uniform' or 'lindisp'")
    if kind == "lindisp" and not isinstance(near, Tensor) and near <= 0:
        raise ValueError(f"near_plane is {near}, but 'lindisp' needs one above 0")

    def stretch(shares: Tensor) -> tuple[Tensor, Tensor]:
        if kind == "uniform":
            edges = (1 - shares) * near + shares * far
        else:
            edges = 1 / ((1 - shares) / near + shares / far)
        return edges[..., :-1], edges[..., 1:]

    return stretch
