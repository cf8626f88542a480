"""What a back end offers to autograd."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.reference.derivatives import differentiate_gradients
from fusefield.reference.grid import Seed
from fusefield.specs.model import ModelSpec


class SecondOrder(NamedTuple):
    """The scalar to differentiate: `directions` · dL_dx + `value_upstream` · outputs.

    dL_dx is what `Kernels.backward` makes of `upstream`. Both upstreams have the same dtype.
    """

    upstream: Tensor
    directions: Tensor
    value_upstream: Tensor | None = None


class Kernels(ABC):
    """A model's passes, on matrices that are checked, contiguous and aligned.

    `x` and `params` are float32. `kept` is whatever `forward` returned beside the outputs.
    """

    spec: ModelSpec
    dtype: torch.dtype
    params_went_to_grad = False  # whether a caller has asked `autograd.grad` for their gradient

    @abstractmethod
    def infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        """The outputs."""

    @abstractmethod
    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, for_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs, and what later passes need. Only `for_inputs` allows derivatives by `x`."""

    @abstractmethod
    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        kept: Sequence[Tensor],
        wanted: tuple[bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `x` and `params`, each if `wanted`."""

    def value_and_gradient(
        self, x: Tensor, params: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The outputs in the dtype of `upstream`, the gradient of `x`, and what to keep."""
        outputs, kept = self.forward(x, params, upstream.dtype, True)
        dL_dx, _ = self.backward(x, params, upstream, kept, (True, False), 0)
        assert dL_dx is not None
        return outputs, dL_dx, kept

    def second_order(
        self,
        x: Tensor,
        params: Tensor,
        scalar: SecondOrder,
        kept: Sequence[Tensor],
        wanted: tuple[bool, bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, ...]:
        """The float32 gradients of `x`, `params` and `scalar.upstream`, each if `wanted`."""
        weights = scalar.value_upstream, scalar.directions, None
        tensors = x, params, scalar.upstream
        return differentiate_gradients(self.spec, self.dtype, seed, tensors, weights, wanted)
