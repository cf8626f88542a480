"""The one interface of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusefield.reference.derivatives import differentiate_gradients
from fusefield.reference.grid import Seed
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec
from fusefield.specs.optimizer import AdamSpec
from fusefield.specs.param_layout import ParamLayout


class SecondOrder(NamedTuple):
    """The scalar to differentiate: `directions` · dL_dx + `value_upstream` · outputs.

    dL_dx is what `Kernels.backward` makes of `upstream`. Both upstreams have the same dtype.
    """

    upstream: Tensor
    directions: Tensor
    value_upstream: Tensor | None = None


class Batch(NamedTuple):
    x: Tensor
    targets: Tensor
    pdf: Tensor | None
    seed: Seed  # of stochastic interpolation


class AdamState(NamedTuple):
    spec: AdamSpec
    layout: ParamLayout
    # Of the step count, the rate, both moments and the counts of updates.
    addresses: tuple[int, ...]


class AdamStep(NamedTuple):
    """A step within a backward pass. `status` is as for `TrainingStep.step_with_adam`."""

    adam: AdamState
    factor: Tensor  # of the gradient; NaN skips the step
    status: Tensor


class TrainingStep(ABC):
    """Takes float32 tensors that are checked, contiguous, aligned and not empty.

    `params` may require a gradient. The loss is a new 0-d float32 tensor. Nothing here may wait
    for a GPU.
    """

    max_adam_samples = 0  # the largest batch that `step_with_adam` takes

    @abstractmethod
    def loss_and_gradient(self, batch: Batch, params: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss and its gradient by `params`, with any Inf or NaN left in them.

        The caller may overwrite the gradient, and is done with it before the next call.
        """

    def step_with_adam(
        self, batch: Batch, params: Tensor, adam: AdamState, status: Tensor
    ) -> Tensor:
        """Updates `params` and Adam's state while it finds the gradient, and returns the loss.

        It notes in `status`, that of reference/step_status.py, whether loss and gradient are
        finite. If they are not, nothing else changes.
        """
        raise NotImplementedError


class JetPasses(ABC):
    """Jets are [channels, samples, outputs]: the values, each input's slopes, and any Laplacian."""

    @abstractmethod
    def forward(self, x: Tensor, params: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The float32 jets, and what the backward pass may use."""

    @abstractmethod
    def backward(
        self, x: Tensor, params: Tensor, upstream: Tensor, kept: Sequence[Tensor]
    ) -> Tensor:
        """The gradient of `params`. `kept` may be empty."""


class Kernels(ABC):
    """A model's passes, on matrices that are checked, contiguous and aligned.

    `x` and `params` are float32. `kept` is whatever `forward` returned beside the outputs.
    """

    backend: str
    spec: ModelSpec
    dtype: torch.dtype
    params_went_to_grad = False  # whether a caller has asked `autograd.grad` for their gradient
    count: Tensor | None = None  # see `within`
    # From the inputs that a Laplacian sums, where there are kernels for jets.
    jet_passes: Callable[[tuple[int, ...]], JetPasses] | None = None

    def within(self, count: Tensor) -> Kernels | None:
        """The same passes on the first `count` rows only, if the kernels can read that themselves.

        The other rows of all results are zero. `count` is a 0-d int64 tensor on the device.
        """
        return None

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

    @property
    def max_adam_samples(self) -> int:
        """The largest batch that `backward_with_adam` takes."""
        return 0

    def backward_with_adam(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        kept: Sequence[Tensor],
        seed: Seed,
        step: AdamStep,
    ) -> None:
        """Updates `params` while it finds their gradient, which it never stores."""
        raise NotImplementedError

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
        return self.by_reference(seed, tensors, weights, wanted)

    def by_reference(
        self,
        seed: Seed,
        tensors: Sequence[Tensor],
        weights: Sequence[Tensor | None],
        wanted: Sequence[bool],
        graph: dict[str, Any] | None = None,
    ) -> tuple[Tensor | None, ...]:
        """`differentiate_gradients`, for what no kernel does."""
        return differentiate_gradients(
            self.spec, self.dtype, seed, tensors, weights, wanted, self.count, graph
        )

    def training_step(self, loss: LossSpec, adam: AdamSpec | None) -> TrainingStep | None:
        """A faster step than autograd's, if there is one. It may apply `adam` itself."""
        return None
