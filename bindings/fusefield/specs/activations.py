"""All that Python knows about each activation. activations.cuh has a struct of the same name."""

import math
from collections.abc import Callable
from dataclasses import dataclass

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


ACTIVATIONS = {
    "None": Activation(lambda x: x, "Identity", slope_bits=0, has_slope_in_value=True),
    "ReLU": Activation(torch.relu, "ReLU", slope_bits=1, has_slope_in_value=True),
    "LeakyReLU": Activation(lambda x: functional.leaky_relu(x, 0.01), "LeakyReLU", slope_bits=1),
    "Exponential": Activation(torch.exp, "Exponential", largest_curvature=lambda gain: math.inf),
    "Sigmoid": Activation(torch.sigmoid, "Sigmoid"),
    "Tanh": Activation(torch.tanh, "Tanh"),
    "Squareplus": Activation(squareplus, "Squareplus"),
    "Softplus": Activation(
        lambda x, gain: functional.softplus(x, beta=gain),
        "Softplus",
        Gain("softplus_beta", lambda value, slope: math.log(2) / value if value else 0),
        largest_curvature=lambda gain: gain / 4,
    ),
    "Sine": Activation(
        lambda x, gain: torch.sin(gain * x),
        "Sine",
        Gain("sine_frequency", lambda value, slope: slope),
        largest_curvature=lambda gain: gain * gain,
    ),
    "SiLU": Activation(functional.silu, "SiLU"),
}
