"""Samples of a fixed shape, whose count stays on the device, so that a step can be captured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusefield import backend
from fusefield.autodiff.operation import Operation, define_operator
from fusefield.backend import Implementations
from fusefield.base.tracing import HAS_OPERATORS, is_building_a_graph, uncompiled
from fusefield.cpu import rays as cpu
from fusefield.cuda.rays import samples as cuda
from fusefield.rays.volrend import check_like_samples, widened
from fusefield.reference import samples as reference

_VISIBLE = Implementations(reference.visible, cuda.visible, cpu.visible)
SAMPLES_SCHEMA = f"({', '.join(['Tensor'] * 7)})"


class Samples(NamedTuple):
    """Flattened samples in the first `count` rows of a budget, from `OccGridEstimator.march`.

    The other rows are steps of no length on the last ray, so they add nothing to any rendering.
    Rays are taken in order while they fit. No ray is cut short.

    Args:
        ray_indices: The ray of each sample.
        t_starts: Where it starts.
        t_ends: Where it ends.
        positions: Its middle, (budget, 3).
        packed_info: Each ray's first sample and count, (n_rays, 2).
        count: A tensor, which modules take as their `count`.
        is_whole: For each ray, False if it was left out. Leave those out of the loss too.

    Example:
        >>> grid = rays.OccGridEstimator([0, 0, 0, 1, 1, 1], resolution=1)
        >>> grid.update_every_n_steps(0, lambda points: torch.ones(len(points)))
        >>> samples = grid.march(torch.zeros(3, 3), torch.eye(3), budget=10, render_step_size=0.25)
        >>> samples.count.item(), samples.is_whole.tolist()
        (8, [True, True, False])
    """

    ray_indices: Tensor
    t_starts: Tensor
    t_ends: Tensor
    positions: Tensor
    packed_info: Tensor
    count: Tensor  # type: ignore[assignment]
    is_whole: Tensor


def visible(
    samples: Samples, sigmas: Tensor, budget: int | None = None, early_stop_eps: float = 1e-4
) -> Samples:
    """Each ray's samples up to the first that is hidden, within another budget.

    Args:
        samples: Candidates.
        sigmas: Their densities.
        budget: The rows of the result. None takes as many as are needed, and waits for the GPU.
        early_stop_eps: A sample that less light reaches is hidden.

    Example:
        >>> grid = rays.OccGridEstimator([0, 0, 0, 1, 1, 1], resolution=1)
        >>> grid.update_every_n_steps(0, lambda points: torch.ones(len(points)))
        >>> samples = grid.march(torch.zeros(3, 3), torch.eye(3), budget=16, render_step_size=0.25)
        >>> rays.visible(samples, torch.full((16,), 20.0), budget=8).count.item()
        6
    """
    _check(samples, sigmas)
    check_budget(budget)
    indices, starts, ends, positions, info, _, is_whole = samples
    if not info.shape[0]:
        return samples
    floats = (each.detach().float() for each in (sigmas, starts, ends, positions))
    arguments = *floats, indices, info, is_whole, early_stop_eps, budget
    if HAS_OPERATORS and budget is not None and is_building_a_graph():
        return Samples(*torch.ops.fusefield.visible(*arguments))
    return Samples(*_visible(*arguments))


def composite(
    samples: Samples, sigmas: Tensor, values: Tensor, edges: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each ray's weighted sum of `values`, and its opacity, depth and distortion, each (n_rays, 1).

    These are the results of `rendering` and `distortion`, from one kernel.

    Args:
        samples: Rows beyond their count are not read.
        sigmas: Their densities, which may be infinite.
        values: (budget, n_channels), such as colours.
        edges: Other starts and ends in which to measure the distortion, such as logarithms.

    Example:
        >>> grid = rays.OccGridEstimator([0, 0, 0, 1, 1, 1], resolution=1)
        >>> grid.update_every_n_steps(0, lambda points: torch.ones(len(points)))
        >>> samples = grid.march(torch.zeros(1, 3), torch.eye(3)[:1], 6, render_step_size=0.25)
        >>> colours, _, depths, _ = rays.composite(samples, torch.full((6,), 1e9), torch.ones(6, 3))
        >>> colours.tolist(), depths.tolist()
        ([[1.0, 1.0, 1.0]], [[0.125]])
    """
    edges = edges or (samples.t_starts, samples.t_ends)
    _check(samples, sigmas, *edges)
    if values.ndim != 2 or values.shape[0] != sigmas.shape[0] or not values.shape[1]:
        raise ValueError(
            f"values have the shape {tuple(values.shape)}, but need a row of channels for each of"
            f" {sigmas.shape[0]} samples"
        )
    if values.device != sigmas.device:
        raise ValueError(f"values are on {values.device}, but the samples on {sigmas.device}")
    sigmas = widened(sigmas)
    floats = (each.to(sigmas.dtype) for each in (values, samples.t_starts, samples.t_ends, *edges))
    results = _COMPOSITE(sigmas, *floats, samples.ray_indices, samples.packed_info)
    sums, opacities, depths, distortions = results.split([values.shape[1], 1, 1, 1], dim=1)
    return sums, opacities, depths / opacities.clamp(min=torch.finfo(sums.dtype).eps), distortions


def check_budget(budget: int | None) -> None:
    if budget is not None and not (isinstance(budget, int | torch.SymInt) and budget >= 0):
        raise ValueError(f"budget is {budget!r}, but must be None or an int of at least 0")


def _check(samples: Samples, sigmas: Tensor, *edges: Tensor) -> None:
    indices, starts, ends, positions, info, _, is_whole = samples
    check_like_samples("sigmas", sigmas, starts)
    for each in edges:
        check_like_samples("edges", each, starts)
    shapes = [each.shape for each in (indices, starts, ends, positions, info)]
    n, n_rays = starts.numel(), is_whole.numel()
    has_types = indices.dtype == info.dtype == torch.long and is_whole.dtype == torch.bool
    if not has_types or shapes != [(n,), (n,), (n,), (n, 3), (n_rays, 2)]:
        raise ValueError("the members of samples do not fit together; see help(rays.Samples)")
    for each in (*samples, *edges):
        if each.device != sigmas.device:
            raise ValueError(f"sigmas are on {sigmas.device}, but the samples on {each.device}")


@uncompiled
def _visible(sigmas: Tensor, *others: Any) -> reference.Packed:
    found: reference.Packed = backend.choose(_VISIBLE, sigmas.device, sigmas.dtype)(sigmas, *others)
    return found


def _visible_shapes(sigmas: Tensor, *others: Any) -> reference.Packed:
    *_, is_whole, _, budget = others
    return reference.new_samples(sigmas, is_whole.shape[0], budget)


def _composite_shapes(sigmas: Tensor, values: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    shape = others[-1].shape[0], values.shape[1] + 3
    return sigmas.new_empty(shape), sigmas.new_empty(sigmas.shape)


def _gradient_shapes(upstream: Tensor, lights: Tensor, *_: Tensor) -> tuple[Tensor]:
    return (lights.new_empty(lights.shape[0], upstream.shape[1] - 2),)


def _gradients(upstream: Tensor, kept: Sequence[Tensor], *shaded: Tensor) -> tuple[Tensor, Tensor]:
    tensors = upstream, kept[0], *shaded
    found = _GRADIENTS(*(tensors if torch.is_grad_enabled() else map(Tensor.detach, tensors)))
    return found[:, -1], found[:, :-1]


_SHADED = (
    "Tensor sigmas, Tensor values, Tensor t_starts, Tensor t_ends, Tensor s_starts, Tensor s_ends,"
    " Tensor ray_indices, Tensor packed_info"
)
_COMPOSITE = Operation(
    "composite",
    f"({_SHADED}) -> (Tensor, Tensor)",
    Implementations(reference.composite, cuda.composite, cpu.composite),
    _gradients,
    n_differentiable=2,
    shapes=_composite_shapes,
)
_GRADIENTS = Operation(
    "composite_gradients",
    f"(Tensor upstream, Tensor lights, {_SHADED}) -> Tensor[]",
    Implementations(
        reference.composite_gradients, cuda.composite_gradients, cpu.composite_gradients
    ),
    shapes=_gradient_shapes,
)
if HAS_OPERATORS:
    define_operator(
        "visible",
        "(Tensor sigmas, Tensor t_starts, Tensor t_ends, Tensor positions, Tensor ray_indices,"
        " Tensor packed_info, Tensor is_whole, float least_light, SymInt budget)"
        f" -> {SAMPLES_SCHEMA}",
        _visible,
        _visible_shapes,
    )
