"""What a loss that cannot be traced may read, as far as the names in its code tell."""

from __future__ import annotations

import functools
import inspect
import numbers
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusefield.modules import Module

_PLAIN = (numbers.Number, np.generic, str, type(None), torch.dtype, torch.device)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "fusefield", "tinycudann"} - {"__main__"}
_MAX_ITEMS, _MAX_PROBES = 64, 4096

Probe = tuple[str, Callable[[], Any]]  # a name for messages, and how to read the value


class Watch:
    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self._roots, self._fingerprint = roots, functools.partial(_fingerprint, device)
        self._probes: list[Probe] = []
        self._objects: list[Any] = []
        self._state: tuple[tuple[str, Hashable], ...] | None = None

    def state(self) -> tuple[tuple[str, Hashable], ...]:
        """It is searched for anew whenever any of it has changed."""
        if self._state is None or self._has_changed():
            self._probes = _Search(self._roots).probes
            self._objects = [read() for _, read in self._probes]
            names = (name for name, _ in self._probes)
            self._state = tuple(zip(names, map(self._fingerprint, self._objects), strict=True))
        return self._state

    def _has_changed(self) -> bool:
        assert self._state is not None
        try:
            values = [read() for _, read in self._probes]
        except (LookupError, AttributeError, ValueError):  # it was deleted
            return True
        return any(map(operator.is_not, values, self._objects)) or any(
            self._fingerprint(value) != known
            for value, (_, known) in zip(values, self._state, strict=True)
        )


def is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN) or inspect.isroutine(value)


def _fingerprint(device: torch.device, value: Any) -> Any:
    """Members of containers and objects have their own."""
    if isinstance(value, Tensor):
        identity = id(value) if value.requires_grad else None
        # A GPU's kernel takes a scalar on the CPU as a constant.
        is_constant = value.is_cpu and not value.dim() and device.type != "cpu"
        number = value.item() if is_constant else None
        return identity, number, value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict | list | tuple | set):
        return len(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MAX_ITEMS else id(value)
    if inspect.isroutine(value) or isinstance(value, type):
        return getattr(value, "__code__", value)
    if isinstance(value, torch.nn.Module):
        return (
            type(value),
            isinstance(value, Module) and value._spec.fades,
            *_members_of_module(value),
        )
    return type(value)


def _members_of_module(module: torch.nn.Module) -> list[str]:
    tensors = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    return [name for name, _ in (*tensors, *module.named_children())]


class _Search:
    """Follows functions' globals and closures, and the attributes that any of them names."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._names: set[str] = set()
        n_names = -1
        while n_names < len(self._names):
            n_names, seen = len(self._names), set()
            self.probes: list[Probe] = [(name, _item(roots, name)) for name in roots]
            for name, read in self.probes:
                value = read()
                if id(value) not in seen and len(self.probes) < _MAX_PROBES:
                    seen.add(id(value))
                    self.probes += self._members(name, value)

    def _members(self, name: str, value: Any) -> Iterator[Probe]:
        if isinstance(value, (Tensor, np.ndarray, *_PLAIN)):
            return
        if isinstance(value, dict | list | tuple):
            keys = value if isinstance(value, dict) else range(len(value))
            if len(value) <= _MAX_ITEMS:
                yield from ((f"{name}[{key!r}]", _item(value, key)) for key in keys)
        elif isinstance(value, types.FunctionType):
            yield from self._members_of_function(value)
        elif not (isinstance(value, type | types.ModuleType) and _is_of_a_library(value)):
            yield from self._attributes(name, value)

    def _members_of_function(self, function: types.FunctionType) -> Iterator[Probe]:
        code = function.__code__
        if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
            if hasattr(function, "__wrapped__"):
                yield code.co_name, _item(vars(function), "__wrapped__")
            return
        names = _names_in(code)
        self._names |= names
        for name in sorted(names & function.__globals__.keys()):
            yield name, _item(function.__globals__, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield name, functools.partial(_contents, cell)
        yield (
            f"the defaults of {code.co_name}",
            functools.partial(getattr, function, "__defaults__"),
        )

    def _attributes(self, name: str, value: Any) -> Iterator[Probe]:
        own, wanted = getattr(value, "__dict__", {}), self._names | {"forward", "__call__"}
        for key in ("__func__", "__self__", "func", "args", "keywords", "fget"):
            if isinstance(value, _WRAPPERS) and hasattr(value, key):
                yield name, functools.partial(getattr, value, key)
        if isinstance(value, torch.nn.Module):
            wanted |= {"training"}
            if _is_of_a_library(type(value)):
                wanted |= {key for key in own if not key.startswith("_")}
            for key in _members_of_module(value):
                yield f"{name}.{key}", functools.partial(getattr, value, key)
        for key in sorted(wanted & own.keys()):
            yield f"{name}.{key}", _item(own, key)
        for base in (value if isinstance(value, type) else type(value)).__mro__:
            if not _is_of_a_library(base):
                for key in sorted(wanted & vars(base).keys() - own.keys()):
                    yield f"{name}.{key}", functools.partial(_own_or_inherited, own, base, key)


_WRAPPERS = (types.MethodType, functools.partial, property, staticmethod, classmethod)


def _item(container: Any, key: Any) -> Callable[[], Any]:
    return functools.partial(operator.getitem, container, key)


def _own_or_inherited(own: Any, base: type, key: str) -> Any:
    return own.get(key, vars(base)[key])


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_of_a_library(value: type | types.ModuleType) -> bool:
    name = value.__module__ if isinstance(value, type) else value.__name__
    return name.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*map(_names_in, nested))
