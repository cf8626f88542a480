"""The captured steps of one Trainer: which one fits a call, and when another is worth making."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusefield.base.torch_internals import version_of
from fusefield.training.general.descent import Descent, Outcome, accumulate
from fusefield.training.general.losses import copied
from fusefield.training.general.replay import recording
from fusefield.training.general.replay.obstacles import Frame, noting_waits

MAX_GRAPHS = 8
STEPS_PER_CAPTURE = 32  # in the long run, as a capture costs a few steps
MAX_MISSES_IN_A_ROW = 64
_MAX_REMEMBERED_CALLS = 64


class Program(ABC):
    """The loss as a function of tensors and numbers, and of what a call's `key` stands for."""

    number_types: Sequence[torch.dtype] = ()

    def __init__(self) -> None:
        self.moving: set[int] = set()  # the tensors that have come from more than one address

    @abstractmethod
    def forward(
        self, context: Any, tensors: Sequence[Tensor], numbers: Sequence[Any]
    ) -> tuple[Tensor, Any]:
        """The loss, and detached outputs. In a capture, the numbers are 0-d tensors."""

    @abstractmethod
    def locate(self, stack: list[Frame]) -> str:
        """The line of the user's code that a stack within a step belongs to."""

    @abstractmethod
    def describe_change(self, before: Any, after: Any) -> str:
        """What differs between two keys."""

    def begin_rehearsal(self) -> None:  # noqa: B027
        """Comes before the run that `may_be_captured` is asked about."""

    def may_be_captured(self, call: Call) -> bool:
        """Asked after the call has run once."""
        return True


class Call(NamedTuple):
    program: Program
    key: Hashable
    context: Any
    tensors: Sequence[Tensor]
    numbers: Sequence[float]


class Replays:
    """`obstacle` is set when no step can be captured, and `variation` when none is worth it."""

    def __init__(self, descent: Descent) -> None:
        self._descent, self._generation = descent, descent.generation
        self._replays: dict[Hashable, _Replay] = {}
        self._addresses_seen: dict[Hashable, list[int]] = {}
        self._credit = MAX_GRAPHS * STEPS_PER_CAPTURE
        self._n_misses_in_a_row = self._n_waiting_rehearsals = 0
        self.is_captured = False
        self.obstacle: str | None = None
        self.variation: str | None = None

    def step(self, call: Call) -> Any:
        layouts = [(t.shape, t.stride(), t.dtype, t.requires_grad, t.is_leaf) for t in call.tensors]
        key, addresses = (call.program, call.key, *layouts), [t.data_ptr() for t in call.tensors]
        self._credit = min(self._credit + 1, MAX_GRAPHS * STEPS_PER_CAPTURE)
        replay = self._replays.get(key) if self._generation == self._descent.generation else None
        if replay and replay.fits(addresses):
            self._replays[key] = self._replays.pop(key)  # the last to be evicted
            self.is_captured, self._n_misses_in_a_row = True, 0
            return replay.run(call)

        self.is_captured = False
        is_promising = self._note_miss(call, key, addresses)
        if not all(each.is_leaf for each in call.tensors):
            self.obstacle = (
                "the loss is given a tensor that was computed from one that requires a gradient:"
                " compute it within the loss, or detach it"
            )
        elif is_promising and self._credit >= STEPS_PER_CAPTURE:
            return self._rehearse_and_capture(call, key)
        return self._run(call).outputs

    def _note_miss(self, call: Call, key: Any, addresses: list[int]) -> bool:
        """Returns whether the call is likely to come again."""
        seen, replay = self._addresses_seen, self._replays.get(key)
        self._n_misses_in_a_row += 1
        if self._n_misses_in_a_row == MAX_MISSES_IN_A_ROW:
            self.variation = _describe_change(next(reversed(seen)), key)
        earlier = seen.pop(key, replay.addresses if replay else None)
        if earlier is not None:
            call.program.moving |= {i for i, each in enumerate(earlier) if each != addresses[i]}
        seen[key] = addresses
        if len(seen) > _MAX_REMEMBERED_CALLS:
            del seen[next(iter(seen))]
        return earlier is not None or self._n_misses_in_a_row == 1

    def _run(self, call: Call) -> Outcome:
        forward = partial(call.program.forward, call.context, call.tensors, call.numbers)
        outcome = self._descent.step(forward)
        return outcome.handed_over()

    def _rehearse_and_capture(self, call: Call, key: Hashable) -> Any:
        """The rehearsal is this step. It also shows a wait, which would wreck a capture."""
        descent, versions = self._descent, list(map(version_of, call.tensors))
        call.program.begin_rehearsal()
        with noting_waits(descent.device, call.program.locate) as waits:
            outcome = self._run(call)
        self._n_waiting_rehearsals = self._n_waiting_rehearsals + 1 if waits else 0
        if self._n_waiting_rehearsals > 1:  # the first may only have set something up
            self.obstacle = f"{waits[0]} waits for the GPU, or copies from the CPU"
        if waits or not (outcome.is_repeatable and call.program.may_be_captured(call)):
            return outcome.outputs

        if self._generation != descent.generation:
            self._replays, self._generation = {}, descent.generation
        self._replays.pop(key, None)
        if len(self._replays) == MAX_GRAPHS:
            del self._replays[next(iter(self._replays))]
        buffers = set(descent.model.buffers())  # a normalisation's kernel counts no version
        written = [
            version_of(tensor) != version or tensor in buffers
            for tensor, version in zip(call.tensors, versions, strict=True)
        ]
        self._credit -= STEPS_PER_CAPTURE
        other = next(iter(self._replays.values()), None)
        try:
            self._replays[key] = _Replay(descent, call, outcome, written, other)
        except RuntimeError as error:
            self.obstacle = f"the capture failed: {str(error).splitlines()[0]}"
        self.is_captured = self.obstacle is None
        return outcome.outputs


class _Replay:
    """Tensors that move are copied in for each step. The others are read where they lie."""

    def __init__(
        self,
        descent: Descent,
        call: Call,
        rehearsal: Outcome,
        written: list[bool],
        other: _Replay | None,
    ) -> None:
        program, context, tensors = call.program, call.context, list(call.tensors)
        self.addresses = [each.data_ptr() for each in tensors]
        self._fixed = [i for i in range(len(tensors)) if i not in program.moving]
        self._copies = {i: t.detach().clone() for i, t in enumerate(tensors) if i in program.moving}
        self._written = [i for i, is_written in enumerate(written) if is_written]
        for i, copy in self._copies.items():
            tensors[i] = copy.detach().requires_grad_(tensors[i].requires_grad)
        self._values: list[float | None] = [None] * len(call.numbers)
        self._numbers = numbers = [
            torch.empty((), dtype=dtype, device=descent.device) for dtype in program.number_types
        ]
        outsiders = [*tensors, *(leaf for leaf, _ in rehearsal.outsiders)]

        def step() -> tuple[Any, list[Tensor], list[tuple[int | Tensor, Tensor]]]:
            outcome = descent.step(partial(program.forward, context, tensors, numbers), outsiders)
            places = {tensor: i for i, tensor in enumerate(tensors)}
            gradients = [(places.get(leaf, leaf), each) for leaf, each in outcome.outsiders]
            return outcome.outputs, outcome.updated, gradients

        leaves = [each for each in (*descent.model.parameters(), *outsiders) if each.requires_grad]
        self._recording: recording.Recording = recording.Recording(
            step, descent.device, leaves, other._recording if other else None
        )

    def fits(self, addresses: list[int]) -> bool:
        return all(addresses[i] == self.addresses[i] for i in self._fixed)

    def run(self, call: Call) -> Any:
        tensors = call.tensors
        for i, copy in self._copies.items():
            copy.copy_(tensors[i].detach() if tensors[i].requires_grad else tensors[i])
        for i, value in enumerate(call.numbers):
            if value != self._values[i]:
                self._numbers[i].fill_(value)
                self._values[i] = value
        outputs, updated, gradients = self._recording.replay()
        for i in self._written:
            if i in self._copies:
                tensors[i].detach().copy_(self._copies[i])
        for param in updated:
            increment_version(param)
        accumulate(
            (tensors[leaf] if isinstance(leaf, int) else leaf, gradient.clone())
            for leaf, gradient in gradients
        )
        return copied(outputs)


def _describe_change(before: Any, after: Any) -> str:
    if before[0] is not after[0]:
        return "the loss takes another path on each step"
    if before[2:] != after[2:]:
        return "the shapes of the loss's tensors change on each step"
    return f"{after[0].describe_change(before[1], after[1])} changes on each step"
