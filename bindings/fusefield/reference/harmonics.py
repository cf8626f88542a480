"""The real spherical harmonics, as polynomials that also hold off the unit sphere."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fusefield.reference.jets import Jet

_Number = TypeVar("_Number", Tensor, Jet)


def spherical_harmonics(inputs: Tensor, degree: int) -> Tensor:
    axes = (2 * inputs - 1).unbind(1)
    return torch.stack(harmonic_columns(axes, torch.zeros_like(axes[0]), degree), dim=1)


def harmonic_columns(axes: Sequence[_Number], zero: _Number, degree: int) -> list[_Number]:
    x, y, z = axes
    real, imaginary = [zero + 1], [zero]  # of the powers of x + iy
    for _ in range(1, degree):
        a, b = real[-1], imaginary[-1]
        real.append(a * x - b * y)
        imaginary.append(a * y + b * x)
    return [
        _polar_factor(z, zero, band, abs(order))
        * (real[order] if order >= 0 else imaginary[-order])
        for band in range(degree)
        for order in range(-band, band + 1)
    ]


def _polar_factor(z: _Number, zero: _Number, band: int, order: int) -> _Number:
    """The `order`-th derivative of Legendre's polynomial `band`, with normalisation and sign."""
    squared_norm = (2 * band + 1) / (4 * math.pi * math.perm(band + order, 2 * order))
    norm = (-1) ** order * math.sqrt(squared_norm * (2 if order else 1)) / 2**band
    total = zero
    for k in range((band - order) // 2 + 1):
        coefficient = (-1) ** k * math.comb(band, k) * math.comb(2 * band - 2 * k, band)
        total = total * z * z + norm * coefficient * math.perm(band - 2 * k, order)
    return total * z if (band - order) % 2 else total
