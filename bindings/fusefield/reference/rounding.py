"""Rounding to a storage precision inside a wider computation."""

import math

import torch
from torch import Tensor


def round_to(values: Tensor, storage: torch.dtype) -> Tensor:
    """Keeps the dtype of `values`. Gradients pass unrounded, so they cannot underflow here."""
    if storage.itemsize >= values.dtype.itemsize:
        return values
    exact = values.detach()
    error = exact.to(storage) - exact
    return values + error.nan_to_num(0.0, math.inf, -math.inf)
