"""Steps through torch.compile's front end, whose guards see every change that the loss can read.

It also repeats what the loss does to Python's objects. No code is generated, so this needs no
compiler: the graph that it traces is run as it is, and captured.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.hooks import RemovableHandle

from fusefield.base.nested import map_leaves
from fusefield.base.torch_internals import guarding_everything, has_gradient_hooks
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.training.general.descent import Descent
from fusefield.training.general.losses import loss_in
from fusefield.training.general.replay import recording
from fusefield.training.general.replay.graph_program import GraphProgram, minimise
from fusefield.training.general.replay.obstacles import (
    Obstacle,
    frames_of,
    function_behind,
    line_of_function,
    users_line,
)
from fusefield.training.general.replay.replays import Replays

_STEPS_PER_START = 200  # the compiler allows few traces, and they take a second or so each
_numbers = itertools.count()


class _Unexpected(Exception):
    """A trace that was made without our settings."""


def _loss_of(model: Any, loss: Any, batch: Any, named: Any, mark: Any) -> tuple[Any, Any]:
    """It runs among the loss's globals, so it can use none of its own."""
    result = loss(model, *batch, **named)
    return result, mark(result)


def _mark(result: Any) -> Tensor:
    return minimise(loss_in(result))


def _logged(value: Any) -> Any:
    """A parameter that the loss returns as it is does not pass through the graph."""
    return value.detach().clone() if isinstance(value, Tensor) and value.requires_grad else value


class Traced:
    def __init__(self, descent: Descent, loss: Callable[..., Any], replays: Replays) -> None:
        self._descent, self._loss, self._replays = descent, loss, replays
        self._compiled: Callable[..., Any] | None = None
        self._n_hooks = self._n_steps = 0
        self._has_run = self._may_trace = False
        self._integers: dict[str, int] = {}
        self._counters: set[str] = set()
        if HAS_OPERATORS and recording.is_possible(descent.device):
            torch.compiler.allow_in_graph(minimise)  # imports the compiler, as torch.optim does

    def step(self, batch: Any, named: Any) -> Any:
        """An `Obstacle` means that nothing has run."""
        if RemovableHandle.next_id != self._n_hooks:
            self._refuse_gradient_hooks()
        self._has_run, self._n_steps = False, self._n_steps + 1
        try:
            result = self._call(self._descent.model, self._loss, batch, named, _mark)
        except Exception as error:
            if self._has_run:
                raise
            is_full = type(error).__name__ == "FailOnRecompileLimitHit"
            if not (is_full and self._n_steps > _STEPS_PER_START):
                raise self._obstacle_in(error, is_full) from None
            self._compiled = None
            return self.step(batch, named)
        if not self._has_run:
            self._replays.obstacle = "torch.compile is switched off, and with it its guards"
            return self._descent.step_on(lambda: result)
        return result if isinstance(result, Tensor) else map_leaves(_logged, result)

    def _call(self, *arguments: Any) -> Any:
        """Our settings for a trace take too long to set for every step."""
        if self._compiled is None:
            self._compiled, self._n_steps = self._compile(), 0
        else:
            try:
                return self._compiled(*arguments)[0]
            except Exception as error:
                if not isinstance(getattr(error, "inner_exception", None), _Unexpected):
                    raise
        with self._expecting_a_trace():
            return self._compiled(*arguments)[0]

    def _refuse_gradient_hooks(self) -> None:
        for name, param in self._descent.model.named_parameters():
            if has_gradient_hooks(param):
                raise Obstacle(f"the parameter {name} has a hook, which a replay would not call")
        self._n_hooks = RemovableHandle.next_id

    def _compile(self) -> Callable[..., Any]:
        if not (HAS_OPERATORS and guarding_everything()):
            raise Obstacle(f"PyTorch {torch.__version__} cannot guard all that the loss reads")
        torch.compiler.allow_in_graph(minimise)
        # The compiler keeps its traces with a function's code, and what varies with its name. It
        # finds any other globals by their module's name, which for a script may be another's.
        code = _loss_of.__code__.replace(co_name=f"_loss_of_{next(_numbers)}")
        function = types.FunctionType(code, self._globals or globals())
        return torch.compile(function, backend=_backend_of(weakref.proxy(self)), fullgraph=True)

    @property
    def _globals(self) -> dict[str, Any]:
        return getattr(function_behind(self._loss), "__globals__", {})

    @contextlib.contextmanager
    def _expecting_a_trace(self) -> Iterator[None]:
        """The compiler takes a global's or a module's int for a constant, even a count of steps."""
        owners = [self._globals, *map(vars, self._descent.model.modules())]
        integers = {
            f"{i} {name}": value
            for i, owner in enumerate(owners)
            for name, value in owner.items()
            if type(value) is int
        }
        changed = (
            key for key, value in integers.items() if self._integers.get(key, value) != value
        )
        self._counters |= {key.split()[1] for key in changed}
        self._integers, self._may_trace = integers, True
        config = torch.compiler.config
        usual = config.dynamic_sources
        patterns = (rf".*\W{re.escape(name)}\W*$" for name in sorted(self._counters))
        config.dynamic_sources = ",".join([usual, *patterns])
        try:
            with warnings.catch_warnings(), guarding_everything() or contextlib.nullcontext():
                warnings.filterwarnings("ignore", module=r"torch\.(_dynamo|_subclasses)")
                yield
        finally:
            config.dynamic_sources, self._may_trace = usual, False

    def _obstacle_in(self, error: Exception, is_full: bool) -> Obstacle:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, Obstacle):
            return cause
        if is_full:
            return Obstacle(
                f"{line_of_function(self._loss)} reads a value that changes on each step, and has"
                " to be traced anew for each; TORCH_LOGS=recompiles names it"
            )
        line = users_line(frames_of(getattr(error, "real_stack", None) or ()))
        return Obstacle(
            f"PyTorch cannot trace {line or line_of_function(self._loss)}, so a change there could"
            f" be missed: {(str(error).splitlines() or [repr(error)])[0].rstrip('.')}"
        )


def _backend_of(traced: Traced) -> Callable[..., Any]:
    """`traced` is a weak proxy, since the compiler holds on to what it is given."""

    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not traced._may_trace:
            raise _Unexpected
        program = GraphProgram(graph, inputs, traced._descent.device)

        def step(*values: Any) -> list[Any]:
            traced._has_run = True
            return program.call(values, traced._replays.step)

        return step

    return backend
