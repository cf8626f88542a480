"""Choosing the target for some data."""

from collections.abc import Mapping
from typing import Any

import torch

from fusefield.tasks.data import Data, Raster, Surface
from fusefield.tasks.domain import Domain
from fusefield.tasks.surface_target import SurfaceTarget
from fusefield.tasks.targets import RasterTarget, SampleTarget, Target


def new_target(data: Data, reading: Mapping[str, Any], device: torch.device) -> Target:
    """`reading` is the run's data section."""
    if isinstance(data, Surface):
        return SurfaceTarget(data, reading, device)
    domain = Domain.of(data, reading["values"])
    if isinstance(data, Raster):
        return RasterTarget(data, domain, device)
    return SampleTarget(data, domain, device, reading["held_out"])
