"""Takes each step in the fastest way that misses no change."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fusefield.training.general.descent import Descent
from fusefield.training.general.replay import recording
from fusefield.training.general.replay.obstacles import Obstacle
from fusefield.training.general.replay.replays import Replays
from fusefield.training.general.replay.traced import Traced
from fusefield.training.general.replay.untraced import Untraced


class Stepper:
    def __init__(self, descent: Descent, loss: Callable[..., Any], capture: bool | None) -> None:
        self._descent, self._loss, self._capture = descent, loss, capture
        self._replays = Replays(descent)
        self._route: Traced | Untraced | None = None
        if capture is not False:
            self._route = Traced(descent, loss, self._replays)
        self.is_captured = self._has_warned = False

    def step(self, batch: Any, named: Any) -> Any:
        descent, replays, device = self._descent, self._replays, self._descent.device
        self.is_captured = False
        if self._route is None or not recording.is_possible(device):
            return self._step_uncaptured(batch, named)
        batch = tuple(map(_as_number, batch))
        named = {name: _as_number(value) for name, value in named.items()}
        try:
            result = self._step_on_route(self._route, batch, named)
        except Obstacle as found:
            obstacle: str | None = str(found)
        else:
            obstacle, self.is_captured = None, replays.is_captured
        if obstacle:  # not within the handler, where a fault of the loss would seem to be ours
            result = self._step_uncaptured(batch, named)
            if descent.device != device:  # which was all that stood in the way
                return result
        if obstacle := obstacle or replays.obstacle:
            self._route, self._replays = None, Replays(descent)
        if (obstacle or replays.variation) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "the Trainer's steps are not captured in a CUDA graph, and so are slower, because"
                f" {obstacle or replays.variation}",
                stacklevel=4,
            )
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self._descent, self._loss, self._capture)

    def _step_on_route(self, route: Traced | Untraced, batch: Any, named: Any) -> Any:
        ranks = self._descent.ranks
        if ranks and not ranks.can_capture:
            raise Obstacle("only NCCL allows that across ranks")
        try:
            return route.step(batch, named)
        except Obstacle as obstacle:
            if isinstance(route, Untraced):
                raise
            if not self._capture:
                raise Obstacle(
                    f"{obstacle}. docs/training.md says when capture=True helps"
                ) from None
        untraced = Untraced(self._descent, self._loss, self._replays)
        result = untraced.step(batch, named)
        self._route = untraced
        return result

    def _step_uncaptured(self, batch: Any, named: Any) -> Any:
        return self._descent.step_on(lambda: self._loss(self._descent.model, *batch, **named))


def _as_number(value: Any) -> Any:
    """The compiler would take NumPy's for a tensor on the CPU."""
    return value.item() if isinstance(value, np.generic) else value
