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
from fusefield.radiance.cameras import Cameras
from fusefield.radiance.clearance import cells_between
from fusefield.radiance.frames import render_in_one_kernel
from fusefield.radiance.scene import parse_scene
from fusefield.radiance.views import over
from fusefield.reference.rays import is_occupied

N_FEATURES = 16
_MAX_LOG_DENSITY = 15
_EMPTY_DENSITY = 5.0  # per side of the inner cube
_CLEARING_STEPS = 200
_LEAST_LIGHT = 1e-3
_NEARNESS_LOSS, _FIRST_STEPS = 0.1, 300
_SAMPLES_AT_ONCE = 2**24
_SAMPLES_PER_RAY = 4  # with fewer, as where most rays miss, a step has room to spare
_CANDIDATES_PER_SAMPLE = 4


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
        >>> trainer = fusefield.Trainer(field, type(field).loss, config["optimizer"])
        >>> origins, directions, rgba = -2 * torch.eye(3), torch.eye(3), torch.ones(3, 4)
        >>> for step in range(3):
        ...     field.prepare_step(step)
        ...     value = trainer.step(origins, directions, rgba)
        >>> [each.shape[-1] for each in field(origins, directions)]
        [3, 1, 1]
    """

    centre: Tensor
    samples_per_ray: Tensor
    nearness_loss: Tensor
    first_backdrop: Tensor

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
        self.step_size = 1 / scene.steps_across
        self.cone_angle = 0 if scene.aabb_scale == 1 else 2 * self.step_size
        self.register_buffer("centre", torch.tensor(scene.centre, dtype=torch.float64))
        self.register_buffer("samples_per_ray", torch.tensor(float(self._longest_ray)))
        self.register_buffer("nearness_loss", torch.tensor(0.0), persistent=False)
        self.register_buffer("first_backdrop", torch.tensor(scene.backdrop or ()), persistent=False)
        self.to(self.geometry.params.device)

    def forward(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each ray's colour (..., 3) over the backdrop or black, its opacity and its depth.

        Args:
            origins: (..., 3), in the units of the poses, as the depth is.
            directions: Of length one.
        """
        if origins.shape[-1:] != (3,) or directions.shape != origins.shape:
            raise ValueError(
                f"origins and directions have the shapes {tuple(origins.shape)} and"
                f" {tuple(directions.shape)}, but need the same, with 3 last"
            )
        origins, directions = self._into_cube(origins), directions.float()
        shown = render_in_one_kernel(self, origins, directions, _MAX_LOG_DENSITY, _LEAST_LIGHT)
        if shown is None:
            n_rays = _SAMPLES_AT_ONCE // self._longest_ray
            chunks = (each.reshape(-1, 3).split(n_rays) for each in (origins, directions))
            parts = [self._render(*chunk) for chunk in zip(*chunks, strict=True)]
            shown = torch.cat(parts).view(*origins.shape[:-1], 5)
        colours, opacities, depths = shown.split([3, 1, 1], -1)
        colours = self._over_backdrop(colours, opacities, directions)
        return colours, opacities, depths * self.scene.side

    def loss(self, origins: Tensor, directions: Tensor, rgba: Tensor) -> Tensor:
        """For a `Trainer`, of `origins`, `directions` and `rgba` as `Views.draw` gives them.

        It has room for a few samples per ray, and takes as many of the rays as fit. So all shapes
        are fixed, and the Trainer can capture its steps.
        """
        origins, directions, n_rays = self._into_cube(origins), directions.float(), len(origins)
        budget = max(_SAMPLES_PER_RAY * n_rays, 2 * self._longest_ray)
        # Going by the last steps, further rays would not fit, so no time is spent on them.
        numbers = torch.arange(n_rays, device=origins.device)
        is_wanted = numbers * self.samples_per_ray.float() < 1.03 * budget
        samples = self._find_samples(origins, directions, budget, is_wanted)
        n_whole = samples.is_whole.sum().clamp(min=1)
        if self.training and torch.is_grad_enabled():
            self.samples_per_ray.lerp_((samples.count / n_whole).to(self.samples_per_ray), 0.25)

        colours, densities = self._shade(samples, origins, directions)
        starts, edges = samples.t_starts, None
        # Every pixel of a view passes just before its camera, where floaters would grow first.
        trust = starts.square().clamp(max=1)
        values, densities = (
            _with_gradient(colours, trust[:, None]),
            _with_gradient(densities, trust),
        )
        if self.scene.aabb_scale > 1:
            values = torch.cat([values, (1 - starts).clamp(min=0).square()[:, None]], dim=1)
        if self.scene.distortion_loss:
            edges = starts.log1p(), samples.t_ends.log1p()
        sums, opacities, _, spread = rays.composite(samples, densities, values, edges)
        if not n_rays:
            return sums.sum()

        # Against a fixed background, fog of its colour would do as well as empty space.
        noise, transparency = torch.rand_like(directions), 1 - rgba[:, 3:]
        if self.backdrop is not None:  # an opaque pixel may show the backdrop itself
            noise = (noise - 0.5) * transparency
        shown = self._over_backdrop(sums[:, :3], opacities, directions).addcmul(
            noise, 1 - opacities
        )
        target = self.as_seen(rgba).addcmul(noise, transparency)
        total: Tensor = self.error(shown.where(samples.is_whole[:, None], target), target) * n_rays
        if self.scene.distortion_loss:
            total = total + self.scene.distortion_loss * spread.sum()
        if self.scene.aabb_scale > 1:
            total = total + self.nearness_loss * sums[:, 3].sum()
        return total / n_whole

    def density(self, points: Tensor) -> Tensor:
        """At `points` (n, 3), per unit of the poses. It is zero where rays skip empty space."""
        points = self._into_cube(points)
        contracted, share = self._contracted(points)
        densities = _density(self.geometry(contracted)) * (1 if share is None else share.square())
        return (
            densities * is_occupied(points, self.grid.binaries, self.grid.aabbs) / self.scene.side
        )

    def as_seen(self, rgba: Tensor) -> Tensor:
        """The colours that the field should give for `rgba`: over the backdrop, or black."""
        if self.backdrop is None:
            return rgba[..., :3] * rgba[..., 3:]
        return over(rgba, self.first_backdrop)

    def n_rays_for(self, n_samples: int) -> int:
        """How many rays `loss` needs for a step of `n_samples` samples."""
        return max(n_samples // _SAMPLES_PER_RAY, 1)

    def clear_between(self, cameras: Cameras) -> None:
        """Keeps the space between the training `cameras` empty. Call it once, before training."""
        if self.scene.aabb_scale > 1:
            places, sizes = self._into_cube(cameras.poses[:, :, 3]), self.grid.binaries.shape[:2]
            self.grid.occs.masked_fill_(cells_between(cameras, places, *sizes).flatten(), -1)

    def prepare_step(self, step: int) -> None:
        """Updates the occupancy grid now and then. Call it before each `step`, counted from 0."""
        if self.scene.aabb_scale > 1 and step <= _FIRST_STEPS:
            # A screen before each camera would explain its picture too, and so would any shape
            # whose colours change with the view. At first the one costs, and the other cannot be.
            progress = step / _FIRST_STEPS
            self.nearness_loss.fill_(_NEARNESS_LOSS * (1 - progress))
            limit, n_views = max(progress - 0.5, 0), self.directions.n_output_dims
            with torch.no_grad():
                of_views = self.colour.layers[0].weight[:, N_FEATURES : N_FEATURES + n_views]
                of_views.clamp_(-limit, limit)

        def density(points: Tensor) -> Tensor:  # per length in the grid
            return _density(self.geometry(self._contracted(points)[0]))

        # Empty space must clear soon, but later a quick decay would lose cells with thin parts.
        decay = 0.85 if step < _CLEARING_STEPS else 0.95
        self.grid.update_every_n_steps(step, density, _EMPTY_DENSITY, decay, warmup_steps=32)

    def _render(self, origins: Tensor, directions: Tensor) -> Tensor:
        samples = self._find_samples(origins, directions)
        colours, densities = self._shade(samples, origins, directions)
        return torch.cat(rays.composite(samples, densities, colours)[:3], dim=1)

    @torch.no_grad()
    def _find_samples(
        self,
        origins: Tensor,
        directions: Tensor,
        budget: int | None = None,
        is_wanted: Tensor | None = None,
    ) -> rays.Samples:
        """Those that light reaches. Only training has a `budget`."""
        candidates = self.grid.march(
            origins,
            directions,
            budget and _CANDIDATES_PER_SAMPLE * budget,
            near_plane=self.scene.near,
            render_step_size=self.step_size,
            stratified=budget is not None,
            cone_angle=self.cone_angle,
            rays_mask=is_wanted,
        )
        return rays.visible(candidates, self._at(candidates)[0], budget, _LEAST_LIGHT)

    def _at(self, samples: rays.Samples) -> tuple[Tensor, Tensor]:
        """Densities, and the features that give colours."""
        points, share = self._contracted(samples.positions)
        features = self.geometry(points, samples.count)
        densities = _density(features)
        if share is not None:
            densities = densities * share.square()
        return densities, features

    def _shade(
        self, samples: rays.Samples, origins: Tensor, directions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Colours and densities."""
        indices = samples.ray_indices
        if origins.requires_grad or directions.requires_grad:  # as when poses are refined
            middles = (samples.t_starts + samples.t_ends)[:, None] / 2
            samples = samples._replace(positions=origins[indices] + directions[indices] * middles)
        densities, features = self._at(samples)
        views = self.directions((directions / 2 + 0.5).index_select(0, indices), samples.count)
        outputs = self.colour(torch.cat([features, views], dim=1), samples.count)
        return softplus(outputs) if self.scene.high_dynamic_range else outputs.sigmoid(), densities

    def _contracted(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """Points in the unit cube. All beyond the inner cube shrinks into a shell of its width.

        Also returns the share of each point's distance from the centre that is in the inner cube.
        """
        if self.scene.aabb_scale == 1:
            return points + 0.5, None
        share = 0.5 / points.abs().amax(1).clamp(min=0.5)
        return points * share.addcmul(share, share, value=-0.5)[:, None] + 0.5, share

    def _into_cube(self, origins: Tensor) -> Tensor:
        return ((origins - self.centre) / self.scene.side).float()

    def _over_backdrop(self, colours: Tensor, opacities: Tensor, directions: Tensor) -> Tensor:
        if self.backdrop is None:
            return colours
        backdrop = self.backdrop.float()
        behind = directions.nan_to_num() @ backdrop[:3] + backdrop[3]
        return colours.addcmul(behind, 1 - opacities)

    @property
    def _longest_ray(self) -> int:
        """Roughly, in samples."""
        return self.scene.steps_across * self.scene.n_levels


def _with_gradient(values: Tensor, factors: Tensor) -> Tensor:
    """The same values, whose gradient is multiplied by `factors`."""
    return values.detach().lerp(values, factors.to(values.dtype))


def _density(features: Tensor) -> Tensor:
    logarithms = features[:, 0].float()
    capped = logarithms.detach().clamp(max=_MAX_LOG_DENSITY)
    if logarithms.requires_grad:  # the gradient goes on beyond the cap
        capped = capped + (logarithms - logarithms.detach())
    return capped.exp()
