"""Launches as plain data. Planners produce them without a GPU; a `Device` runs them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import torch

CUDA_TYPES = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}


@dataclass(frozen=True)
class Limits:
    """All that a planner may know about a GPU."""

    arch: int  # the compute capability whose instructions kernels may use: 75, 80, 90, ...
    n_multiprocessors: int
    shared_bytes: int  # the most that one block can ask for


@dataclass(frozen=True)
class Slot:
    """A 64-bit argument, a pointer or a count, that is given anew each time a plan runs.

    It stands for the plan's `index`-th value plus `offset`, in bytes if that value is a pointer.
    """

    index: int
    offset: int = 0

    def __add__(self, offset: int) -> Slot:
        return Slot(self.index, self.offset + offset)


@dataclass(frozen=True)
class Int64:
    """A 64-bit constant. A bare `int` is 32 bits wide."""

    value: int


NULL = Int64(0)

# A tuple is a nested struct or an array.
Argument: TypeAlias = "Slot | Int64 | int | float | tuple[Argument, ...]"


@dataclass(frozen=True)
class Launch:
    """One launch of the struct `kernel`, which src/kernels/`file`.cu defines.

    `arguments` lists the members of that struct's `Args` in order. `includes` names further
    headers under include/fusefield that the template arguments in `kernel` need.

    A kernel that starts early, while its predecessor still runs, hides its launch latency. But it
    also keeps that predecessor's split of L1 cache and shared memory.
    """

    file: str
    kernel: str
    blocks: tuple[int, int]
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    includes: tuple[str, ...] = ()
    starts_early: bool = True
    n_tensor_maps: int = 0  # how many of the first arguments come from `tensor_map`

    @cached_property
    def packed(self) -> tuple[bytes, list[tuple[int, int]]]:
        return pack_arguments(self.arguments)

    @cached_property
    def source(self) -> str:
        """The translation unit. Its one entry point is called `file`."""
        headers = [f"fusefield/{name}" for name in self.includes] + [f"{self.file}.cu"]
        n_bytes = len(self.packed[0])
        return (
            "".join(f'#include "{header}"\n' for header in headers)
            + f"namespace fusefield {{ using Kernel = {self.kernel}; }}\n"
            + f"FUSEFIELD_ENTRY({self.file}, fusefield::Kernel, {self.threads}, {n_bytes})\n"
        )


def pack_arguments(arguments: Sequence[Argument]) -> tuple[bytes, list[tuple[int, int]]]:
    """The struct as C lays it out, and (byte position, slot index) for each slot in it."""
    packed = bytearray()
    slots = []

    def pad_to(alignment: int) -> None:
        packed.extend(bytes(-len(packed) % alignment))

    def append(argument: Argument) -> None:
        alignment = _alignment(argument)
        pad_to(alignment)
        if isinstance(argument, tuple):
            for member in argument:
                append(member)
            pad_to(alignment)
        elif isinstance(argument, Slot):
            slots.append((len(packed), argument.index))
            packed.extend(struct.pack("<q", argument.offset))
        elif isinstance(argument, Int64):
            packed.extend(struct.pack("<q", argument.value))
        elif isinstance(argument, float):
            packed.extend(struct.pack("<f", argument))
        else:
            packed.extend(struct.pack("<i" if argument < 0 else "<I", argument))

    append(tuple(arguments))
    return bytes(packed), slots


def _alignment(argument: Argument) -> int:
    if isinstance(argument, tuple):
        return max(map(_alignment, argument))
    return 8 if type(argument) in (Slot, Int64) else 4


def template(name: str, *arguments: str | int) -> str:
    """The C++ spelling of a template instance. Strings are our own type names, never a user's."""
    spelled = (str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
    return f"{name}<{', '.join(spelled)}>"


def float_bits(value: float) -> str:
    """A float32 as a template argument, which a real cannot be."""
    return f"{struct.unpack('<I', struct.pack('<f', value))[0]:#x}u"


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
