"""For `capture=True`: captures a loss that cannot be traced, by running its Python."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fusefield.backend import switches
from fusefield.base.nested import flatten, map_leaves
from fusefield.training.general.descent import Descent
from fusefield.training.general.losses import detached, loss_in
from fusefield.training.general.replay.obstacles import (
    BEYOND_THE_LOSS,
    Frame,
    Obstacle,
    line_of_function,
    users_line,
)
from fusefield.training.general.replay.replays import Call, Program, Replays
from fusefield.training.general.replay.rewrites import WithoutWaits
from fusefield.training.general.replay.watch import Watch, is_plain


class Untraced(Program):
    def __init__(self, descent: Descent, loss: Callable[..., Any], replays: Replays) -> None:
        super().__init__()
        self._descent, self._loss, self._replays = descent, loss, replays
        self._watch = Watch({"the loss": loss, "model": descent.model}, descent.device)
        self._generators_before: bytes | None = None

    def step(self, batch: Any, named: Any) -> Any:
        """An `Obstacle` means that nothing has run."""
        leaves: list[Any] = []
        outline = flatten((batch, named), leaves)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        for each in leaves:
            if isinstance(each, Tensor) and each.device != self._descent.device:
                raise Obstacle(f"the batch holds a tensor on {each.device}, away from the model")
            if not (isinstance(each, Tensor) or is_plain(each)):
                raise Obstacle(f"the batch holds a {type(each).__name__}, whose changes are unseen")
        values = tuple(Tensor if isinstance(each, Tensor) else each for each in leaves)
        identities = tuple(id(each) for each in tensors if isinstance(each, torch.nn.Parameter))
        key = ("a number in the batch", outline, values, identities), *self._surroundings()
        return self._replays.step(Call(self, key, (batch, named), tensors, ()))

    def forward(
        self, context: Any, tensors: Sequence[Tensor], numbers: Sequence[Any]
    ) -> tuple[Tensor, Any]:
        # Aliases, as the loss may make them require a gradient.
        given = (each if each.requires_grad else each.detach() for each in tensors)
        batch, named = map_leaves(lambda x: next(given) if isinstance(x, Tensor) else x, context)
        with WithoutWaits():
            result = self._loss(self._descent.model, *batch, **named)
        return loss_in(result), detached(result)

    def locate(self, stack: list[Frame]) -> str:
        within = [i for i, (file, _) in enumerate(stack) if file == __file__][1:]
        return (within and users_line(stack[within[-1] :])) or BEYOND_THE_LOSS

    def describe_change(self, before: Any, after: Any) -> str:
        return next((str(each[0]) for each in after if each not in before), "what the loss reads")

    def begin_rehearsal(self) -> None:
        self._generators_before = _generators_of_the_host(self._descent.device)

    def may_be_captured(self, call: Call) -> bool:
        """Not a loss that changes what it reads, which no replay would do again."""
        if _generators_of_the_host(self._descent.device) != self._generators_before:
            self._replays.obstacle = (
                f"{line_of_function(self._loss)} draws random numbers on the CPU"
            )
            return False
        return bool(self._surroundings() == call.key[1:])  # type: ignore[index]

    def _surroundings(self) -> tuple[tuple[str, Hashable], ...]:
        precision = torch.is_autocast_enabled(), switches(torch.float32)
        return (
            ("the precision", precision),
            ("a hook", RemovableHandle.next_id),
            *self._watch.state(),
        )


def _generators_of_the_host(device: torch.device) -> bytes:
    of_pytorch = None if device.type == "cpu" else torch.get_rng_state().numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), of_pytorch))
