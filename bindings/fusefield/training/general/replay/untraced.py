"""For `capture=True`: captures a loss that cannot be traced, and watches what it may read."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.base.nested import flatten, map_leaves
from fusefield.training.general.descent import Descent
from fusefield.training.general.losses import detached, loss_in
from fusefield.training.general.replay.obstacles import BEYOND_THE_LOSS, Frame, Obstacle, users_line
from fusefield.training.general.replay.replays import Call, Program, Replays

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MAX_DEPTH, _MAX_ITEMS = 3, 64


class Untraced(Program):
    def __init__(self, descent: Descent, loss: Callable[..., Any], replays: Replays) -> None:
        super().__init__()
        self._descent, self._loss, self._replays = descent, loss, replays

    def step(self, batch: Any, named: Any) -> Any:
        """An `Obstacle` means that nothing has run."""
        leaves: list[Any] = []
        outline = flatten((batch, named), leaves)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        for each in leaves:
            if isinstance(each, Tensor) and each.device != self._descent.device:
                raise Obstacle(f"the batch holds a tensor on {each.device}, away from the model")
            if not isinstance(each, (Tensor, *_PLAIN)) and not inspect.isroutine(each):
                raise Obstacle(f"the batch holds a {type(each).__name__}, whose changes are unseen")
        values = tuple(Tensor if isinstance(each, Tensor) else each for each in leaves)
        identities = tuple(id(each) for each in tensors if isinstance(each, torch.nn.Parameter))
        key = ("a number in the batch", outline, values, identities), *self._watched()
        return self._replays.step(Call(self, key, (batch, named), tensors, ()))

    def forward(
        self, context: Any, tensors: Sequence[Tensor], numbers: Sequence[Any]
    ) -> tuple[Tensor, Any]:
        # Aliases, as the loss may make them require a gradient.
        given = (each if each.requires_grad else each.detach() for each in tensors)
        batch, named = map_leaves(lambda x: next(given) if isinstance(x, Tensor) else x, context)
        result = self._loss(self._descent.model, *batch, **named)
        return loss_in(result), detached(result)

    def locate(self, stack: list[Frame]) -> str:
        within = [i for i, (file, _) in enumerate(stack) if file == __file__][1:]
        return (within and users_line(stack[within[-1] :])) or BEYOND_THE_LOSS

    def describe_change(self, before: Any, after: Any) -> str:
        return next((str(each[0]) for each in after if each not in before), "the model")

    def may_be_captured(self, call: Call) -> bool:
        """Not a loss that changes what it reads, which no replay would do again."""
        return bool(tuple(self._watched()) == call.key[1:])  # type: ignore[index]

    def _watched(self) -> Iterator[tuple[str, Hashable]]:
        model, loss = self._descent.model, self._loss
        yield "autocast", (torch.is_autocast_enabled(), torch.get_float32_matmul_precision())
        yield "a hook", torch.utils.hooks.RemovableHandle.next_id
        owner = getattr(loss, "__self__", loss)
        function: Any = getattr(loss, "func", loss)  # of a partial
        names = _names_in_class_of(owner).union(
            _names_in(getattr(function, "__code__", None)),
            *(_names_in_class_of(each) for each in model.modules()),
        )
        known: dict[str, Any] = {"the loss": owner, "the model": model}
        if isinstance(loss, functools.partial):
            known |= {"an argument of the loss": loss.args, **loss.keywords}
        if hasattr(function, "__globals__"):
            code, cells = function.__code__, function.__closure__ or ()
            known |= {
                n: function.__globals__[n] for n in _names_in(code) if n in function.__globals__
            }
            known |= dict(zip(code.co_freevars, map(_contents, cells), strict=True))
        for name, value in known.items():
            yield from _state_of(name, value, names | {"training"}, _MAX_DEPTH)


def _state_of(
    name: str, value: Any, names: frozenset[str], depth: int
) -> Iterator[tuple[str, Hashable]]:
    """Of an object's attributes, only those count that the code `names`."""
    members: Mapping[Any, Any] = {}
    if isinstance(value, _PLAIN):
        yield name, value
    elif isinstance(value, Tensor):
        identity = id(value) if value.requires_grad else None
        yield name, (identity, value.data_ptr(), value.shape, value.stride(), value.dtype)
    elif isinstance(value, dict | list | tuple):
        if len(value) <= _MAX_ITEMS:
            members = value if isinstance(value, dict) else dict(enumerate(value))
    elif not (inspect.isroutine(value) or isinstance(value, type | types.ModuleType)):
        attributes = getattr(value, "__dict__", {}).items()
        members = {key: each for key, each in attributes if key in names and key[0] != "_"}
    if isinstance(value, torch.nn.Module) and depth:
        yield name, id(value)
        own = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
        for key, each in (*own, *value.named_children()):
            yield from _state_of(f"{name}.{key}", each, names, depth)
    for key, each in members.items() if depth else ():
        yield from _state_of(f"{name}.{key}", each, names, depth - 1)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType | None) -> frozenset[str]:
    if code is None:
        return frozenset()
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*map(_names_in, nested))


def _names_in_class_of(value: Any) -> frozenset[str]:
    return _names_in_class(value.__class__)


@functools.lru_cache(maxsize=256)
def _names_in_class(kind: type) -> frozenset[str]:
    classes = (each for each in kind.__mro__ if each is not torch.nn.Module)
    methods = (
        m.fget if isinstance(m, property) else m for each in classes for m in vars(each).values()
    )
    return frozenset().union(*(_names_in(m.__code__) for m in methods if inspect.isfunction(m)))
