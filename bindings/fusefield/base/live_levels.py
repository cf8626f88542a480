"""A module's `active_levels` on its GPU, where each replay of a CUDA graph reads it."""

from __future__ import annotations

import itertools
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fusefield.base import capture

_numbers = itertools.count(1)
_by_number: WeakValueDictionary[int, LiveLevels] = WeakValueDictionary()


class LiveLevels:
    """Eager calls take the count from their spec, so a change cannot reach their backward pass."""

    def __init__(self, count: int) -> None:
        self._count = count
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
                self._copies[device] = torch.full((), self._count, dtype=torch.int32, device=device)

    def change(self, count: int) -> None:
        for device in self._copies:
            capture.refuse_capture(device, "a change of active_levels", "make it between replays")
        for copy in self._copies.values():
            copy.fill_(count)
        self._count = count

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            capture.refuse_capture(
                device, "the first call with params on another device", "make one beforehand"
            )
            self.place(device)
        return self._copies[device]
