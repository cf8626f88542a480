"""All that Python knows about each activation. activations.cuh has a struct of the same name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Gain:
    """A setting by which an activation multiplies its input."""

    key: str  # in a network's configuration and in `NetworkSpec`
    from_values: Callable[[float, float], float]  # from the value and the slope at zero


@dataclass(frozen=True)
class Activation:
    function: Callable[..., Tensor]  # it takes the gain too, if there is one
    # From its input, its value and its gain to its slope, and its curvature unless that is zero.
    derivatives: Callable[[Tensor, Tensor, Any], tuple[Tensor, Tensor | None]]
    layer: str  # the class that `to_torch` uses, of torch.nn or of plain/layers.py
    gain: Gain | None = None
    # From its gain to a bound on its second derivative, by which that is fitted into float16.
    largest_curvature: Callable[[float], float] = lambda gain: 2.5
    slope_bits: int | None = None  # that tell its slope, if it is made of straight pieces
    has_slope_in_value: bool = False  # so that a backward pass needs only the values

    @property
    def is_curved(self) -> bool:
        return self.slope_bits is None


def squareplus(x: Tensor) -> Tensor:
    return (10 * x + torch.sqrt(100 * x * x + 4)) / 20


def _of_squareplus(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    inverse = torch.rsqrt(100 * x * x + 4)
    return 0.5 + 5 * x * inverse, 20 * inverse**3


def _of_softplus(x: Tensor, _: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    slope = torch.sigmoid(gain * x)
    return slope, gain * slope * (1 - slope)


def _of_silu(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    s = torch.sigmoid(x)
    return s * (1 + x * (1 - s)), s * (1 - s) * (2 + x * (1 - 2 * s))


def _of_gelu(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return (1 + torch.erf(x / math.sqrt(2))) / 2 + x * density, (2 - x * x) * density


ACTIVATIONS = {
    "None": Activation(
        lambda x: x,
        lambda x, y, gain: (torch.ones_like(x), None),
        "Identity",
        slope_bits=0,
        has_slope_in_value=True,
    ),
    "ReLU": Activation(
        torch.relu,
        lambda x, y, gain: ((x > 0).to(x.dtype), None),
        "ReLU",
        slope_bits=1,
        has_slope_in_value=True,
    ),
    "LeakyReLU": Activation(
        lambda x: functional.leaky_relu(x, 0.01),
        lambda x, y, gain: (torch.ones_like(x).masked_fill(x <= 0, 0.01), None),
        "LeakyReLU",
        slope_bits=1,
    ),
    "Exponential": Activation(
        torch.exp, lambda x, y, gain: (y, y), "Exponential", largest_curvature=lambda gain: math.inf
    ),
    "Sigmoid": Activation(
        torch.sigmoid, lambda x, y, gain: (y * (1 - y), y * (1 - y) * (1 - 2 * y)), "Sigmoid"
    ),
    "Tanh": Activation(torch.tanh, lambda x, y, gain: (1 - y * y, 2 * y * (y * y - 1)), "Tanh"),
    "Squareplus": Activation(squareplus, _of_squareplus, "Squareplus"),
    "Softplus": Activation(
        lambda x, gain: functional.softplus(x, beta=gain),
        _of_softplus,
        "Softplus",
        Gain("softplus_beta", lambda value, slope: math.log(2) / value if value else 0),
        largest_curvature=lambda gain: gain / 4,
    ),
    "Sine": Activation(
        lambda x, gain: torch.sin(gain * x),
        lambda x, y, gain: (gain * torch.cos(gain * x), -gain * gain * y),
        "Sine",
        Gain("sine_frequency", lambda value, slope: slope),
        largest_curvature=lambda gain: gain * gain,
    ),
    "SiLU": Activation(functional.silu, _of_silu, "SiLU"),
    "GELU": Activation(functional.gelu, _of_gelu, "GELU"),
}
