"""Volume rendering: from densities or opacities along rays to weights, colours and depths."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusefield.rays.pack import check_indices
from fusefield.rays.scan import exclusive_prod, exclusive_sum
from fusefield.reference.samples import MAX_DENSITY, add_by_ray

SampleFunction = Callable[..., tuple[Tensor, Tensor]]


def rendering(
    t_starts: Tensor,
    t_ends: Tensor,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    rgb_sigma_fn: SampleFunction | None = None,
    rgb_alpha_fn: SampleFunction | None = None,
    render_bkgd: Tensor | None = None,
    expected_depths: bool = True,
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """Each ray's colour (n_rays, 3), opacity (n_rays, 1) and depth (n_rays, 1), and a dict.

    The dict has the samples' "weights", "trans", "alphas" and "rgbs", and any "sigmas".

    Args:
        t_starts: Where each sample starts, batched or flattened.
        t_ends: Where it ends.
        ray_indices: For flattened samples, the ray of each.
        n_rays: For flattened samples, the number of rays.
        rgb_sigma_fn: Takes the first three arguments, and returns colours and densities.
        rgb_alpha_fn: Or else one that returns colours and opacities.
        render_bkgd: A colour behind the samples, for all rays or for each.
        expected_depths: Whether depths are divided by the opacity.

    Example:
        >>> starts = torch.arange(4.0)[None]
        >>> def white_wall(t_starts, t_ends, ray_indices):
        ...     return torch.ones(1, 4, 3), 100.0 * (t_starts >= 2)
        >>> colours, _, depths, _ = rays.rendering(starts, starts + 1, rgb_sigma_fn=white_wall)
        >>> colours.tolist(), depths.tolist()
        ([[1.0, 1.0, 1.0]], [[2.5]])
    """
    function = rgb_alpha_fn if rgb_sigma_fn is None else rgb_sigma_fn
    if function is None:
        raise ValueError("rendering needs rgb_sigma_fn or rgb_alpha_fn")
    rgbs, amounts = function(t_starts, t_ends, ray_indices)
    if rgb_sigma_fn is not None:
        weights, trans, alphas = render_weight_from_density(
            t_starts, t_ends, amounts, ray_indices=ray_indices
        )
        extras = {"alphas": alphas, "sigmas": amounts}
    else:
        check_like_samples("alphas", amounts, t_starts)
        weights, trans = render_weight_from_alpha(amounts, ray_indices=ray_indices)
        extras = {"alphas": amounts}
    colours = accumulate_along_rays(weights, rgbs, ray_indices, n_rays)
    opacities = accumulate_along_rays(weights, None, ray_indices, n_rays)
    middles = (t_starts + t_ends)[..., None] / 2
    depths = accumulate_along_rays(weights, middles, ray_indices, n_rays)
    if expected_depths:
        depths = depths / opacities.clamp(min=torch.finfo(opacities.dtype).eps)
    if render_bkgd is not None:
        colours = colours + render_bkgd * (1 - opacities)
    return colours, opacities, depths, {"weights": weights, "trans": trans, "rgbs": rgbs, **extras}


def render_transmittance_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """The share of light that reaches each sample.

    Args:
        alphas: The samples' opacities, batched or flattened.
        packed_info: For flattened samples, each ray's first sample and count.
        ray_indices: Or else the ray of each sample.
        n_rays: Not needed.
        prefix_trans: A factor on each result, for what earlier samples have let through.

    Example:
        >>> rays.render_transmittance_from_alpha(torch.full((1, 3), 0.5)).tolist()
        [[1.0, 0.5, 0.25]]
    """
    trans = exclusive_prod(1 - widened(alphas), packed_info, ray_indices)
    return trans if prefix_trans is None else trans * prefix_trans


def render_transmittance_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The share of light that reaches each sample, and the sample's opacity.

    Args:
        t_starts: Where each sample starts, batched or flattened.
        t_ends: Where it ends.
        sigmas: Its density, which may be infinite.
        packed_info: For flattened samples, each ray's first sample and count.
        ray_indices: Or else the ray of each sample.
        n_rays: Not needed.
        prefix_trans: A factor on each transmittance, for what earlier samples have let through.

    Example:
        >>> t, sigmas = torch.arange(3.0)[None], torch.tensor([[0, torch.inf, 0]])
        >>> rays.render_transmittance_from_density(t, t + 1, sigmas)[0].tolist()
        [[1.0, 1.0, 0.0]]
    """
    check_like_samples("t_ends", t_ends, t_starts)
    check_like_samples("sigmas", sigmas, t_starts)
    thickness = widened(sigmas).clamp(max=MAX_DENSITY) * (t_ends - t_starts)
    trans = exclusive_sum(thickness, packed_info, ray_indices).neg().exp()
    return trans if prefix_trans is None else trans * prefix_trans, -torch.expm1(-thickness)


def render_weight_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each sample's share in its ray's colour, and the share of light that reaches it.

    Args:
        alphas: The samples' opacities, batched or flattened.
        packed_info: For flattened samples, each ray's first sample and count.
        ray_indices: Or else the ray of each sample.
        n_rays: Not needed.
        prefix_trans: A factor on each transmittance, for what earlier samples have let through.

    Example:
        >>> rays.render_weight_from_alpha(torch.full((1, 2), 0.5))[0].tolist()
        [[0.5, 0.25]]
    """
    trans = render_transmittance_from_alpha(alphas, packed_info, ray_indices, n_rays, prefix_trans)
    return trans * alphas, trans


def render_weight_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's share in its ray's colour, the share of light that reaches it, and its opacity.

    Args:
        t_starts: Where each sample starts, batched or flattened.
        t_ends: Where it ends.
        sigmas: Its density, which may be infinite.
        packed_info: For flattened samples, each ray's first sample and count.
        ray_indices: Or else the ray of each sample.
        n_rays: Not needed.
        prefix_trans: A factor on each transmittance, for what earlier samples have let through.

    Example:
        >>> t, sigmas = torch.arange(2.0)[None], torch.full((1, 2), torch.inf)
        >>> rays.render_weight_from_density(t, t + 1, sigmas)[0].tolist()
        [[1.0, 0.0]]
    """
    trans, alphas = render_transmittance_from_density(
        t_starts, t_ends, sigmas, packed_info, ray_indices, n_rays, prefix_trans
    )
    return trans * alphas, trans, alphas


@torch.no_grad()
def render_visibility_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Which samples are neither hidden nor transparent.

    Args:
        alphas: The samples' opacities, batched or flattened.
        packed_info: For flattened samples, each ray's first sample and count.
        ray_indices: Or else the ray of each sample.
        n_rays: Not needed.
        early_stop_eps: A sample that less light reaches is hidden.
        alpha_thre: One with a lower opacity is transparent.
        prefix_trans: A factor on each transmittance, for what earlier samples have let through.

    Example:
        >>> rays.render_visibility_from_alpha(torch.ones(1, 2)).tolist()
        [[True, False]]
    """
    trans = render_transmittance_from_alpha(alphas, packed_info, ray_indices, n_rays, prefix_trans)
    return _is_visible(trans, alphas, early_stop_eps, alpha_thre)


@torch.no_grad()
def render_visibility_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Which samples are neither hidden nor transparent.

    Args:
        t_starts: Where each sample starts, batched or flattened.
        t_ends: Where it ends.
        sigmas: Its density, which may be infinite.
        packed_info: For flattened samples, each ray's first sample and count.
        ray_indices: Or else the ray of each sample.
        n_rays: Not needed.
        early_stop_eps: A sample that less light reaches is hidden.
        alpha_thre: One with a lower opacity is transparent.
        prefix_trans: A factor on each transmittance, for what earlier samples have let through.

    Example:
        >>> t = torch.arange(2.0)[None]
        >>> rays.render_visibility_from_density(t, t + 1, torch.full((1, 2), 20.0)).tolist()
        [[True, False]]
    """
    trans, alphas = render_transmittance_from_density(
        t_starts, t_ends, sigmas, packed_info, ray_indices, n_rays, prefix_trans
    )
    return _is_visible(trans, alphas, early_stop_eps, alpha_thre)


def accumulate_along_rays(
    weights: Tensor,
    values: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
) -> Tensor:
    """The weighted sum of each ray's values, (n_rays, n_channels), in a fixed order.

    Args:
        weights: One for each sample, batched or flattened.
        values: In that shape, and then the channels. By default, one channel of ones.
        ray_indices: For flattened samples, the ray of each.
        n_rays: For flattened samples, the number of rays.

    Example:
        >>> rays.accumulate_along_rays(torch.ones(3), None, torch.tensor([0, 2, 2]), 3).tolist()
        [[1.0], [0.0], [2.0]]
    """
    terms = weights[..., None]
    if values is not None:
        if values.shape[:-1] != weights.shape:
            raise ValueError(
                f"values have the shape {tuple(values.shape)}, but need that of the weights,"
                f" {tuple(weights.shape)}, and then their channels"
            )
        terms = terms * values
    if ray_indices is None:
        return terms.sum(-2)
    if n_rays is None or weights.ndim != 1:
        raise ValueError("ray_indices go with flattened weights, and with n_rays")
    check_indices(ray_indices, weights.shape[0])
    return add_by_ray(terms, ray_indices, n_rays)


def accumulate_along_rays_(
    weights: Tensor,
    values: Tensor | None = None,
    ray_indices: Tensor | None = None,
    outputs: Tensor | None = None,
) -> None:
    """Adds the result of `accumulate_along_rays` to `outputs`."""
    if outputs is None:
        raise ValueError("accumulate_along_rays_ needs the outputs to add to")
    outputs.add_(accumulate_along_rays(weights, values, ray_indices, len(outputs)))


def check_like_samples(name: str, values: Tensor, t_starts: Tensor) -> None:
    if values.shape != t_starts.shape:
        raise ValueError(
            f"{name} have the shape {tuple(values.shape)}, but need that of the samples,"
            f" {tuple(t_starts.shape)}"
        )


def _is_visible(trans: Tensor, alphas: Tensor, least_light: float, least_alpha: float) -> Tensor:
    # NaN stays, so that a field which has diverged does not pass for empty space.
    is_hidden = trans < least_light
    return ~(is_hidden | (alphas < least_alpha) if least_alpha > 0 else is_hidden)


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
