"""What a module offers besides being called."""

from __future__ import annotations

import operator

import torch

from fusefield.runners import Runner
from fusefield.specs.model import ModelSpec


class FieldMembers(torch.nn.Module):
    params: torch.nn.Parameter
    _spec: ModelSpec
    _runners: dict[object, Runner]

    @property
    def active_levels(self) -> int:
        """How many levels of each grid count, from the coarsest. The others give zeros.

        None stands for all of them.
        """
        return self._spec.n_active_levels

    @active_levels.setter
    def active_levels(self, count: int | None) -> None:
        count = _checked_level_count(count, self._spec.n_levels)
        if count != self._spec.n_active_levels:
            self._change_spec(self._spec.with_active_levels(count))

    def _change_spec(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._runners = {}  # a new one, since shallow copies and replicas share the old


def _checked_level_count(count: int | None, n_levels: int) -> int:
    if count is None:
        return n_levels
    try:
        number = None if isinstance(count, bool) else operator.index(count)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"active_levels is {count!r}, but must be an integer, or None for all")
    if not 0 <= number <= n_levels:
        rule = f"be from 0 to {n_levels}" if n_levels else "be 0, as this model has no grid"
        raise ValueError(f"active_levels is {number}, but must {rule}")
    return number
