"""Lets one of autograd's nodes do the work of another, within one backward pass."""

import functools
import weakref
from typing import Any

import torch

from fusefield.base.torch_internals import after_backward_pass, current_backward_pass, is_awaited


class Pair:
    """Two nodes whose gradients go to the same inputs, so that one can do the work of both.

    The engine runs them in either order, and may run only one.
    """

    def __init__(self, first: Any, second: Any) -> None:
        self._nodes = weakref.ref(first), weakref.ref(second)
        self._left: dict[int, list[Any]] = {}  # by backward pass, since a graph can be retained

    @property
    def is_whole(self) -> bool:
        return all(node() is not None for node in self._nodes)

    def meet(self, node: Any, work: Any) -> tuple[bool, Any]:
        """Returns whether `node` is rid of its `work`, and what the other left. None is no work."""
        task, own = current_backward_pass(), [work]
        if task not in self._left:
            first, second = (each() for each in self._nodes)
            if not is_awaited(second if node is first else first):
                return False, None
            if self._left.setdefault(task, own) is own:
                at_the_end = functools.partial(self._require_taken, task)
                weakref.finalize(at_the_end, self._left.pop, task, None)  # if the pass fails
                after_backward_pass(at_the_end)
                return work is not None, None
        return False, self._left.pop(task)[0]

    def _require_taken(self, task: int) -> None:
        if self._left.pop(task, [None])[0] is not None:
            raise RuntimeError(
                f"a gradient is incomplete: PyTorch {torch.__version__} skipped a node that it"
                " had announced. Use `value_and_gradient` instead of `autograd.grad`."
            )
