"""A saved model as a function of the data's own coordinates, with values in the data's units."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fusefield.errors import CheckpointError
from fusefield.modules import Module
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError
from fusefield.tasks.exporting.files import load_model
from fusefield.tasks.saved_runs import SavedRun, checkpoint_at


class Field(nn.Module):
    """Works in float64 around `model`, as `Scale` does, and for the same reason."""

    low: Tensor
    span: Tensor
    lowest_value: Tensor
    value_span: Tensor

    def __init__(self, model: nn.Module, domain: Domain) -> None:
        super().__init__()
        self.model = model
        self.bounds = domain.coordinates.low, domain.coordinates.high
        self.size = domain.size
        self._knee = domain.values.knee
        self._dtype = getattr(torch, domain.in_floats().dtype)
        low, span = domain.coordinates.warped_range()
        names = ("low", "span", "lowest_value", "value_span")
        ranges = (low, np.where(span, span, 1), *domain.values.warped_range())
        for name, values in zip(names, ranges, strict=True):
            self.register_buffer(name, torch.from_numpy(values.copy()))

    def forward(self, points: Tensor) -> Tensor:
        if points.shape[-1:] != self.low.shape:
            raise ValueError(
                f"the points have shape {tuple(points.shape)}, but need [..., {len(self.low)}]"
            )
        unit: Tensor = self.model(((points.double() - self.low) / self.span).float())
        unit = unit.clamp(0, 1) if self.size else unit
        values = unit.double() * self.value_span + self.lowest_value
        if self._knee is not None:  # ONNX Runtime has no sinh in float64
            values = (values.exp() - (-values).exp()) * (self._knee / 2)
        return values.to(self._dtype)


def domain_of(path: Path, model: Module) -> Domain:
    """A checkpoint of a program's own is a field on the unit cube."""
    saved = SavedRun.find(path)
    domain = saved.domain if saved else Domain.unit(model.n_input_dims, model.n_output_dims)
    assert isinstance(domain, Domain)
    return domain


def load_field(
    path: str | os.PathLike[str], device: torch.device | str | None = None
) -> torch.nn.Module:
    """A module from points (..., inputs) in the data's coordinates to values in its units.

    The centre of the first pixel is (0.5, 0.5). The module has the data's lowest and highest corner
    as `bounds`, and its pixels as `size`. Its `model` works on the unit cube. Of posed pictures it
    is a `RadianceField` instead. Its parameters require no gradient.

    Args:
        path: A .safetensors file of `fusefield export`, a checkpoint or a run's folder. One that
            cannot be read, is altered or is newer raises `CheckpointError`.
        device: Where the module goes; by default the current GPU, if there is one.

    Example:
        >>> model = fusefield.Network(2, 3, {"n_neurons": 16})
        >>> fusefield.Trainer(model, {"otype": "L2"}, {"otype": "Adam"}).save("field.safetensors")
        >>> field = exports.load_field("field.safetensors", "cpu")
        >>> field(torch.rand(5, 2)).shape
        torch.Size([5, 3])
    """
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        file = checkpoint_at(Path(path))
        model = load_model(file, place)
        if not isinstance(model, Module):
            return model
        return Field(model, domain_of(file, model)).to(place).eval()
    except TaskError as error:
        raise CheckpointError(str(error)) from error
