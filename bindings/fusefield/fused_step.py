"""What a back end offers the Trainer, if it has a faster step than autograd's."""

from __future__ import annotations

from abc import ABC, abstractmethod

from torch import Tensor

from fusefield.optimizers import Adam
from fusefield.reference.grid import Seed


class FusedStep(ABC):
    """Takes float32 tensors that are checked, contiguous, aligned and not empty.

    `params` may require a gradient. `seed` drives stochastic interpolation. The loss is a new 0-d
    float32 tensor. Nothing here may wait for a GPU.
    """

    max_adam_samples = 0  # the largest batch that `step_with_adam` takes

    @abstractmethod
    def loss_and_gradient(
        self, x: Tensor, targets: Tensor, pdf: Tensor | None, params: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        """The mean loss and its gradient by `params`, with any Inf or NaN left in them.

        The caller may overwrite the gradient, and is done with it before the next call.
        """

    def step_with_adam(
        self,
        x: Tensor,
        targets: Tensor,
        pdf: Tensor | None,
        params: Tensor,
        seed: Seed,
        adam: Adam,
        status: Tensor,
    ) -> Tensor:
        """Updates `params` and `adam.state` while it finds the gradient, and returns the loss.

        It notes in `status`, that of optimizers/status.py, whether loss and gradient are finite.
        If they are not, nothing else changes.
        """
        raise NotImplementedError
