"""The losses in plain PyTorch. Denominators of the relative ones are held constant."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusefield.specs.loss import LossSpec

_FLOOR = 0.01
_HUBER_THRESHOLD = 0.1

_Terms = tuple[Tensor, Tensor]


def _squared(error: Tensor, denominator: Tensor | None = None) -> _Terms:
    weighted = error if denominator is None else error / (denominator.detach() + _FLOOR)
    return error * weighted, 2 * weighted


def _absolute(error: Tensor, denominator: Tensor | None = None) -> _Terms:
    slope = torch.ones_like(error).copysign(error.detach())
    if denominator is not None:
        slope = slope / (denominator.detach() + _FLOOR)
    return error * slope, _with_overflow_of(error, slope)


def _huber(error: Tensor) -> _Terms:
    clamped = error.clamp(-_HUBER_THRESHOLD, _HUBER_THRESHOLD)
    return clamped * (2 * error - clamped), _with_overflow_of(error, 2 * clamped)


def _with_overflow_of(error: Tensor, gradient: Tensor) -> Tensor:
    """A bounded gradient would hide NaN and infinity from a GradScaler."""
    return gradient + 0 * error


def _luminance(prediction: Tensor) -> Tensor:
    colour = prediction[..., :3]
    if prediction.shape[-1] >= 6:
        colour = colour + prediction[..., 3:6]
    return 0.299 * colour[..., 0:1] + 0.587 * colour[..., 1:2] + 0.114 * colour[..., 2:3]


# Value and gradient per element, from the prediction p, the target y and the density q.
_TERMS: dict[str, Callable[[Tensor, Tensor, Tensor | float], _Terms]] = {
    "L2": lambda p, y, q: _squared(p - y),
    "RelativeL2": lambda p, y, q: _squared(p - y, p.square()),
    "RelativeL2Luminance": lambda p, y, q: _squared(p - y, _luminance(p).square()),
    "L1": lambda p, y, q: _absolute(p - y),
    "RelativeL1": lambda p, y, q: _absolute(p - y, p.abs()),
    "Mape": lambda p, y, q: _absolute(p - y, y.abs()),
    "Smape": lambda p, y, q: _absolute(p - y, (p.abs() + y.abs()) / 2),
    "CrossEntropy": lambda p, y, q: (-y * p.log(), -y / p),
    "Variance": lambda p, y, q: (y.square() * (q - p) / (p * q), -(y / p).square()),
    "Huber": lambda p, y, q: _huber(p - y),
}


def value_and_gradient(
    spec: LossSpec, prediction: Tensor, target: Tensor, pdf: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Both are differentiable, in float64 for a float64 prediction and else in float32."""
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    density = 1.0 if pdf is None else pdf.to(dtype)
    values, gradient = _TERMS[spec.otype](prediction.to(dtype), target.to(dtype), density)
    divisor = density * max(prediction.numel(), 1)
    return (values / divisor).sum(), gradient / divisor
