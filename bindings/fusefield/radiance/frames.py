"""The quick way to render an unchanged `RadianceField` on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusefield.backend import kernel_device
from fusefield.base.torch_internals import has_forward_hooks
from fusefield.base.tracing import needs_plain_operations
from fusefield.cuda.rays import frames
from fusefield.modules import Encoding, Network, NetworkWithInputEncoding

_ORIGINAL = "fusefield.radiance.field", "RadianceField"
_PARTS = {"geometry": NetworkWithInputEncoding, "directions": Encoding, "colour": Network}


def render_in_one_kernel(
    field: Any, origins: Tensor, directions: Tensor, max_log_density: float, least_light: float
) -> Tensor | None:
    """Colour, opacity and depth, or None where the kernel might not compute what `field` does.

    That includes every copy and subclass of `RadianceField`.
    """
    if torch.is_grad_enabled() or needs_plain_operations() or not _is_unchanged(field):
        return None
    scene, params = field.scene, (field.geometry.params, field.colour.params)
    binaries, shape = field.grid.binaries, (scene.n_levels, *[scene.occupancy_resolution] * 3)
    gpu = kernel_device(origins.device)
    is_there = all(each.device == origins.device for each in (directions, binaries, *params))
    if not (gpu and is_there and origins.numel() and binaries.shape == shape):
        return None
    described = frames.Field(
        field.geometry._spec,
        field.directions._spec,
        field.colour._spec,
        scene.occupancy_resolution,
        scene.n_levels,
        field.step_size,
        field.cone_angle,
        scene.near,
        scene.high_dynamic_range,
        max_log_density,
        least_light,
    )
    if not frames.can_render(described, gpu.limits):
        return None
    return frames.render(gpu, described, params, binaries, origins, directions)


def _is_unchanged(field: Any) -> bool:
    parts: list[tuple[Any, Any]] = [
        (getattr(field, name, None), kind) for name, kind in _PARTS.items()
    ]
    return (type(field).__module__, type(field).__name__) == _ORIGINAL and all(
        type(part) is kind
        and part.dtype is torch.float16
        and not has_forward_hooks(part)
        and not part._spec.attentions
        for part, kind in parts
    )
