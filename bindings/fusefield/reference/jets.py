"""Values that carry their derivatives by a model's inputs, so that one forward pass gives both."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Jet:
    value: Tensor
    slopes: Tensor
    """With one more axis in front, for the inputs."""
    laplacian: Tensor
    """With one more axis too, which is empty if no input is summed."""
    summed: tuple[int, ...]

    @staticmethod
    def of_inputs(x: Tensor, summed: tuple[int, ...]) -> Jet:
        slopes = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[:, None]
        laplacian = x.new_zeros(int(bool(summed)), *x.shape)
        return Jet(x, slopes.expand(-1, x.shape[0], -1), laplacian, summed)

    def map(self, linear: Callable[..., Tensor], *others: Jet) -> Jet:
        """`linear` works along the last axis, and takes a tensor of each jet."""
        return Jet(
            linear(self.value, *[each.value for each in others]),
            linear(self.slopes, *[each.slopes for each in others]),
            linear(self.laplacian, *[each.laplacian for each in others]),
            self.summed,
        )

    def joined(self, *others: Jet) -> Jet:
        """With their columns after its own."""
        return self.map(lambda *parts: torch.cat(parts, -1), *others)

    def with_value(self, value: Tensor) -> Jet:
        return Jet(value, self.slopes, self.laplacian, self.summed)

    def through(self, value: Tensor, slope: Tensor, curvature: Tensor | None) -> Jet:
        """The chain rule, for a function that has those three at each of its values."""
        laplacian = self.laplacian * slope
        if curvature is not None and self.summed:
            laplacian = laplacian + curvature * self._dot(self)
        return Jet(value, self.slopes * slope, laplacian, self.summed)

    def __add__(self, other: Jet | float) -> Jet:
        if isinstance(other, Jet):
            return self.map(torch.add, other)
        return self.with_value(self.value + other)

    def __sub__(self, other: Jet) -> Jet:
        return self.map(torch.sub, other)

    def __mul__(self, other: Jet | float) -> Jet:
        if not isinstance(other, Jet):
            return self.map(lambda part: part * other)
        slopes = self.slopes * other.value + other.slopes * self.value
        laplacian = self.laplacian * other.value + other.laplacian * self.value
        if self.summed:
            laplacian = laplacian + 2 * self._dot(other)
        return Jet(self.value * other.value, slopes, laplacian, self.summed)

    def _dot(self, other: Jet) -> Tensor:
        products = (self.slopes * other.slopes).unbind()
        return sum([products[axis] for axis in self.summed[1:]], products[self.summed[0]])
