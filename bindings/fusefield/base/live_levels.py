"""A module's `active_levels` on its GPU, where each replay of a CUDA graph reads it.

It is one int64. The low half is the count rounded up, and the high half is the count in `STEPS`.
"""

from __future__ import annotations

import itertools
import math
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fusefield.base import capture

STEPS = 2**20  # to a level; spline_grid.cuh has this too

_numbers = itertools.count(1)
_by_number: WeakValueDictionary[int, LiveLevels] = WeakValueDictionary()


def live_fade(live_count: Tensor, level: int) -> Tensor:
    return (live_count // 2**32 - level * STEPS).clamp(0, STEPS) / STEPS


def _packed(count: float) -> int:
    return round(count * STEPS) << 32 | math.ceil(count)


class LiveLevels:
    """Eager calls take the count from their spec, so a change cannot reach their backward pass."""

    def __init__(self, count: float) -> None:
        self._count = count
        self._is_read_as_whole = False  # by a graph that will not be captured again
        self._copies: dict[torch.device, Tensor] = {}
        self.number = next(_numbers)  # how a compiled graph names this
        _by_number[self.number] = self

    @staticmethod
    def numbered(number: int) -> LiveLevels:
        return _by_number[number]

    def place(self, device: torch.device) -> None:
        """Comes ahead of any capture, which would record the first write and not carry it out."""
        if device not in self._copies and not capture.is_capturing(device):
            with torch.inference_mode(False):
                self._copies[device] = torch.full((), _packed(self._count), device=device)

    def note_capture(self, fades: bool) -> None:
        self._is_read_as_whole |= not (fades or capture.is_renewable.get())

    def change(self, count: float) -> None:
        if count % 1 and self._is_read_as_whole:
            raise RuntimeError(
                f"active_levels is {count}, but a CUDA graph was captured while it was an integer,"
                " and cannot fade a level in: assign a float, such as 1.0, before the module's"
                " first capture, or capture a copy.deepcopy() of it"
            )
        for device in self._copies:
            capture.refuse_capture(device, "a change of active_levels", "make it between replays")
        for copy in self._copies.values():
            copy.fill_(_packed(count))
        self._count = count

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            capture.refuse_capture(
                device, "the first call with params on another device", "make one beforehand"
            )
            self.place(device)
        return self._copies[device]
