"""Launches one kernel whose arguments are tensors and numbers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fusefield.base.tensors import address_of
from fusefield.cuda.device import Device, Plan
from fusefield.cuda.launch import Launch, Slot, Struct, ceil_div
from fusefield.cuda.planning.schedule import capacity_for

THREADS = 256


class Blocks(NamedTuple):
    n_blocks: int
    threads: int
    shared_bytes: int
    starts_early: bool = True


def launch(
    gpu: Device, file: str, kernel: str, n_threads: int, shared_bytes: int = 0, /, **arguments: Any
) -> None:
    """Starts at least `n_threads`. Tensors are contiguous, ints 64 bits wide, and dicts structs."""
    n_blocks = ceil_div(capacity_for(max(n_threads, 1)), THREADS)
    launch_blocks(gpu, file, kernel, Blocks(n_blocks, THREADS, shared_bytes), arguments)


def launch_blocks(
    gpu: Device, file: str, kernel: str, blocks: Blocks, arguments: dict[str, Any]
) -> None:
    values: list[int] = []
    gpu.run(_plan(gpu, file, kernel, blocks, _layout(arguments, values)), *values)


def _layout(arguments: dict[str, Any], values: list[int]) -> tuple[Any, ...]:
    """The names, and the members that are floats or structs. All others go to `values`."""
    constants: list[tuple[str, Any]] = []
    for name, argument in arguments.items():
        if type(argument) is int:  # most are, and asking for a tensor takes long
            values.append(argument)
        elif isinstance(argument, dict):
            constants.append((name, _layout(argument, values)))
        elif isinstance(argument, float):
            constants.append((name, argument))
        else:
            is_pointer = argument is None or isinstance(argument, Tensor)
            values.append(address_of(argument) if is_pointer else int(argument))
    return tuple(arguments), *constants


def _struct(layout: tuple[Any, ...], numbers: Iterator[int]) -> Struct:
    names, constants = layout[0], dict(layout[1:])

    def member(each: Any) -> Any:
        if each is None:
            return Slot(next(numbers))
        return _struct(each, numbers) if isinstance(each, tuple) else each

    return {name: member(constants.get(name)) for name in names}


@functools.lru_cache(maxsize=1024)
def _plan(gpu: Device, file: str, kernel: str, blocks: Blocks, layout: tuple[Any, ...]) -> Plan:
    arguments, (n_blocks, threads, shared_bytes, early) = _struct(layout, itertools.count()), blocks
    shape = (n_blocks, 1), threads
    return gpu.plan([Launch(file, kernel, *shape, arguments, shared_bytes, starts_early=early)])
