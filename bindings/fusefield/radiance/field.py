"""A radiance field in the manner of instant-ngp. Copy this file to start a model of your own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fusefield import rays
from fusefield.loss import Loss
from fusefield.modules import Encoding, Network, NetworkWithInputEncoding
from fusefield.radiance.scene import parse_scene
from fusefield.radiance.views import over

N_FEATURES = 16
_MAX_LOG_DENSITY = 15
_EMPTY_DENSITY = 5.0  # per side of the inner cube
_CLEARING_STEPS = 200
_LEAST_LIGHT = 1e-3
_NEARNESS_LOSS, _NEARNESS_STEPS = 0.1, 300
_SAMPLES_AT_ONCE = 2**24


class RadianceField(nn.Module):
    """A density and a colour at every point, and an occupancy grid that skips empty space.

    Args:
        config: With the sections "encoding" and "network" for the density, "dir_encoding" and
            "rgb_network" for the colour, "loss" and "scene".
        seed: Of the initial parameters.

    Example:
        >>> config = fusefield.load_config("data/config_radiance.json")
        >>> config["scene"] = {"side": 2, "steps_across": 16, "occupancy_resolution": 8}
        >>> field = radiance.RadianceField(config).cpu()
        >>> trainer = fusefield.Trainer(field, type(field).loss, config["optimizer"], capture=False)
        >>> origins, directions, rgba = -2 * torch.eye(3), torch.eye(3), torch.ones(3, 4)
        >>> for step in range(3):
        ...     field.prepare_step(step)
        ...     value = trainer.step(origins, directions, rgba)
        >>> [each.shape[-1] for each in field(origins, directions)]
        [3, 1, 1]
    """

    centre: Tensor
    samples_per_ray: Tensor

    def __init__(self, config: Mapping[str, Any], seed: int = 1337) -> None:
        super().__init__()
        self.scene = scene = parse_scene(config.get("scene", {}))
        self.geometry = NetworkWithInputEncoding(
            3, N_FEATURES, config["encoding"], config["network"], seed
        )
        self.directions = Encoding(3, config["dir_encoding"], seed=(seed + 1) % 2**32)
        n_inputs = N_FEATURES + self.directions.n_output_dims
        self.colour = Network(n_inputs, 3, config["rgb_network"], (seed + 2) % 2**32)
        self.backdrop = None
        if scene.backdrop:  # its colour may change a little with the direction
            self.backdrop = nn.Parameter(torch.tensor([*[[0.0] * 3] * 3, scene.backdrop]))
        self.error = Loss(config["loss"])
        self.grid = rays.OccGridEstimator(
            [-0.5] * 3 + [0.5] * 3, scene.occupancy_resolution, scene.n_levels
        )
        self.grid.occs.fill_(2 * _EMPTY_DENSITY)  # no cell is dropped before it has had its chance
        self._nearness_loss = 0.0
        self.step_size = 1 / scene.steps_across
        self.cone_angle = 0 if scene.aabb_scale == 1 else 2 * self.step_size
        self.register_buffer("centre", torch.tensor(scene.centre, dtype=torch.float64))
        self.register_buffer("samples_per_ray", torch.tensor(float(self._longest_ray)))
        self.to(self.geometry.params.device)

    def forward(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each ray's colour (..., 3) over the backdrop or black, its opacity and its depth.

        Args:
            origins: (..., 3), in the units of the poses, as the depth is.
            directions: Of length one.
        """
        n_rays = _SAMPLES_AT_ONCE // self._longest_ray
        chunks = (each.reshape(-1, 3).split(n_rays) for each in (origins, directions))
        parts = [self._render(*chunk)[0] for chunk in zip(*chunks, strict=True)]
        colours, opacities, depths = (
            torch.cat(parts).view(*origins.shape[:-1], 5).split([3, 1, 1], -1)
        )
        return colours, opacities, depths * self.scene.side

    def loss(self, origins: Tensor, directions: Tensor, rgba: Tensor) -> Tensor:
        """For a `Trainer`, of `origins`, `directions` and `rgba` as `Views.draw` gives them."""
        shown, (weights, starts, ends, indices) = self._render(origins, directions, jitters=True)
        self.samples_per_ray.lerp_(weights.new_tensor(len(weights) / max(len(shown), 1)), 0.25)
        if not len(shown):
            return shown.sum()
        # Against a fixed background, fog of its colour would do as well as empty space.
        noise, transparency = torch.rand_like(shown[:, :3]), 1 - rgba[:, 3:]
        if self.backdrop is not None:  # an opaque pixel may show the backdrop itself
            noise = (noise - 0.5) * transparency
        colours = shown[:, :3] + noise * (1 - shown[:, 3:4])
        loss: Tensor = self.error(colours, self.as_seen(rgba) + noise * transparency)
        if self.scene.distortion_loss:
            spread = rays.distortion(weights, starts.log1p(), ends.log1p(), indices, len(shown))
            loss = loss + self.scene.distortion_loss * spread.mean()
        if self._nearness_loss:
            nearness = (weights * (1 - starts).clamp(min=0).square()).sum() / len(shown)
            loss = loss + self._nearness_loss * nearness
        return loss

    def as_seen(self, rgba: Tensor) -> Tensor:
        """The colours that the field should give for `rgba`: over the backdrop, or black."""
        return over(rgba, rgba.new_tensor(self.scene.backdrop) if self.scene.backdrop else 0)

    def n_rays_for(self, n_samples: int) -> int:
        """How many rays have about `n_samples` samples, going by the last steps."""
        return max(round(n_samples / max(float(self.samples_per_ray), 4)), 1)

    def prepare_step(self, step: int) -> None:
        """Updates the occupancy grid now and then. Call it before each `step`, counted from 0."""
        if self.scene.aabb_scale > 1:
            # A screen before each camera would explain its picture too, so at first that costs.
            self._nearness_loss = _NEARNESS_LOSS * max(1 - step / _NEARNESS_STEPS, 0)

        def density(points: Tensor) -> Tensor:
            return self._at(points)[0]

        # Empty space must clear soon, but later a quick decay would lose cells with thin parts.
        decay = 0.85 if step < _CLEARING_STEPS else 0.95
        self.grid.update_every_n_steps(step, density, _EMPTY_DENSITY, decay, warmup_steps=32)

    def _render(
        self, origins: Tensor, directions: Tensor, jitters: bool = False
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        origins = ((origins - self.centre) / self.scene.side).float()
        directions = directions.float()
        views = self.directions(directions.nan_to_num() / 2 + 0.5)

        def look(starts: Tensor, ends: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
            origin, direction = (each.index_select(0, indices) for each in (origins, directions))
            points = origin.addcmul(direction, (starts + ends)[:, None], value=0.5)
            densities, features = self._at(points)
            return densities / _reach(points)[:, 0] ** 2, features

        def shade(starts: Tensor, ends: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
            densities, features = look(starts, ends, indices)
            inputs = torch.cat([features, views.index_select(0, indices)], dim=1)
            colours = self._as_colours(self.colour(inputs))
            # Every pixel of a view passes just before its camera, where floaters would grow first.
            trust = starts.square().clamp(max=1)
            return _with_gradient(colours, trust[:, None]), _with_gradient(densities, trust)

        indices, starts, ends = self.grid.sampling(
            origins,
            directions,
            sigma_fn=lambda *samples: look(*samples)[0],
            near_plane=self.scene.near,
            render_step_size=self.step_size,
            early_stop_eps=_LEAST_LIGHT,
            stratified=jitters,
            cone_angle=self.cone_angle,
        )
        behind = None
        if self.backdrop is not None:
            behind = directions.nan_to_num() @ self.backdrop[:3] + self.backdrop[3]
        *results, extras = rays.rendering(starts, ends, indices, len(origins), shade, None, behind)
        return torch.cat(results, dim=1), (extras["weights"], starts, ends, indices)

    def _at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Densities, per length in the grid, and the features that give colours."""
        if self.scene.aabb_scale > 1:  # all that is outside shrinks into a shell of the same width
            reach = _reach(points)
            points = points * ((1 - 0.5 / reach) / reach)
        features = self.geometry(points + 0.5)
        excess = (features[:, 0].detach() - _MAX_LOG_DENSITY).clamp(min=0)  # the gradient goes on
        return (features[:, 0] - excess).exp(), features

    def _as_colours(self, outputs: Tensor) -> Tensor:
        return softplus(outputs) if self.scene.high_dynamic_range else outputs.sigmoid()

    @property
    def _longest_ray(self) -> int:
        """Roughly, in samples."""
        return self.scene.steps_across * self.scene.n_levels


def _with_gradient(values: Tensor, factors: Tensor) -> Tensor:
    """The same values, whose gradient is multiplied by `factors`."""
    return values.detach().lerp(values, factors)


def _reach(points: Tensor) -> Tensor:
    """How many times the inner cube must grow to hold each point."""
    return (2 * points.abs().amax(1, keepdim=True)).clamp(min=1)
