"""The real spherical harmonics, as polynomials that also hold off the unit sphere."""

import math

import torch
from torch import Tensor


def spherical_harmonics(inputs: Tensor, degree: int) -> Tensor:
    x, y, z = (2 * inputs - 1).unbind(1)
    real, imaginary = [torch.ones_like(x)], [torch.zeros_like(x)]  # of the powers of x + iy
    for _ in range(1, degree):
        a, b = real[-1], imaginary[-1]
        real.append(a * x - b * y)
        imaginary.append(a * y + b * x)
    return torch.stack(
        [
            _polar_factor(z, band, abs(order)) * (real[order] if order >= 0 else imaginary[-order])
            for band in range(degree)
            for order in range(-band, band + 1)
        ],
        dim=1,
    )


def _polar_factor(z: Tensor, band: int, order: int) -> Tensor:
    """The `order`-th derivative of Legendre's polynomial `band`, with normalisation and sign."""
    squared_norm = (2 * band + 1) / (4 * math.pi * math.perm(band + order, 2 * order))
    norm = (-1) ** order * math.sqrt(squared_norm * (2 if order else 1)) / 2**band
    total = torch.zeros_like(z)
    for k in range((band - order) // 2 + 1):
        coefficient = (-1) ** k * math.comb(band, k) * math.comb(2 * band - 2 * k, band)
        total = total * z * z + norm * coefficient * math.perm(band - 2 * k, order)
    return total * z if (band - order) % 2 else total
