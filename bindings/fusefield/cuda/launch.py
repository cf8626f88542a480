"""Launches as plain data. Planners produce them without a GPU; a `Device` runs them."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

CUDA_TYPES = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}
RING_BYTES = 128  # of shared memory beside the slots of a CopyRing


@dataclass(frozen=True)
class Limits:
    """All that a planner may know about a GPU."""

    arch: int  # the compute capability whose instructions kernels may use: 75, 80, 90, ...
    n_multiprocessors: int
    shared_bytes: int  # the most that one block can ask for
    cache_bytes: int  # of the L2 cache
    # The `shared_bytes` of the GPU itself, where it runs the code of one with less.
    own_shared_bytes: int = field(default=0, compare=False)

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """On one multiprocessor, as far as shared memory decides."""
        reserved = 1024 if self.arch >= 80 else 0  # by the driver, for each block
        return (self.shared_bytes + reserved) // (shared_bytes + reserved)

    def resident_blocks(self, shared_bytes: int, most: int) -> int:
        """On the whole GPU, if registers allow `most` on a multiprocessor."""
        own = replace(self, shared_bytes=self.own_shared_bytes or self.shared_bytes)
        return self.n_multiprocessors * max(1, min(own.blocks_that_fit(shared_bytes), most))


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

# A tuple is an array. A struct gives its members by their names in C++, and in their order there.
Argument: TypeAlias = "Slot | Int64 | int | float | tuple[Argument, ...] | Struct"
Struct: TypeAlias = dict[str, Argument]

# A member of a record of a plan's values: an int when the plan runs, and a Slot while it is made.
Value: TypeAlias = Any
SCRATCH = Slot(0)
_Values = TypeVar("_Values", bound=NamedTuple)


def slots_of(values: type[_Values]) -> _Values:
    """The slots for a record whose members follow `SCRATCH` among a plan's values."""
    return values._make(Slot(1 + i) for i in range(len(values._fields)))


@dataclass(frozen=True)
class Launch:
    """One launch of the struct `kernel`, which src/kernels/`file`.cu defines.

    `arguments` is that struct's `Args`. `includes` names further headers under include/fusefield
    that the template arguments in `kernel` need.

    A kernel that starts early, while its predecessor still runs, hides its launch latency. But it
    also keeps that predecessor's split of L1 cache and shared memory.
    """

    file: str
    kernel: str
    blocks: tuple[int, int]
    threads: int
    arguments: Struct
    shared_bytes: int = 0
    includes: tuple[str, ...] = ()
    starts_early: bool = True
    n_tensor_maps: int = 0  # how many of the first arguments come from `tensor_map`

    @cached_property
    def packed(self) -> Packed:
        return pack_arguments(self.arguments, alignment=64 if self.n_tensor_maps else 1)

    @cached_property
    def source(self) -> str:
        """The translation unit. Its one entry point is called `file`."""
        headers = [f"fusefield/{name}" for name in self.includes] + [f"{self.file}.cu"]
        data, _, offsets = self.packed
        return (
            "".join(f'#include "{header}"\n' for header in headers)
            + f"namespace fusefield {{\nusing Kernel = {self.kernel};\n"
            + "".join(f"FUSEFIELD_MEMBER({name}, {offset})\n" for name, offset in offsets.items())
            + f"}}\nFUSEFIELD_ENTRY({self.file}, fusefield::Kernel, {self.threads}, {len(data)})\n"
        )


class Packed(NamedTuple):
    data: bytes
    slots: list[tuple[int, int]]  # each one's position in `data`, and its index
    offsets: dict[str, int]  # of the members; an array's first element stands for all


def pack_arguments(arguments: Argument, alignment: int = 1) -> Packed:
    """The struct as C lays it out."""
    data, slots, offsets = bytearray(), [], {}

    def pad_to(alignment: int) -> None:
        data.extend(bytes(-len(data) % alignment))

    def append(argument: Argument, path: str | None) -> None:
        own_alignment = _alignment(argument)
        pad_to(own_alignment)
        if path and not isinstance(argument, dict):
            offsets[path[1:]] = len(data)
        if isinstance(argument, dict):
            for name, member in argument.items():
                append(member, None if path is None else f"{path}.{name}")
        elif isinstance(argument, tuple):
            for i, element in enumerate(argument):
                is_checked = path and i == 0 and isinstance(element, dict)
                append(element, f"{path}[0]" if is_checked else None)
        elif isinstance(argument, Slot):
            slots.append((len(data), argument.index))
            data.extend(struct.pack("<q", argument.offset))
        elif isinstance(argument, Int64):
            data.extend(struct.pack("<q", argument.value))
        else:
            code = "<f" if isinstance(argument, float) else "<i" if argument < 0 else "<I"
            data.extend(struct.pack(code, argument))
        pad_to(own_alignment)

    append(arguments, "")
    pad_to(alignment)
    return Packed(bytes(data), slots, offsets)


def _alignment(argument: Argument) -> int:
    if isinstance(argument, dict | tuple):
        return max(map(_alignment, argument.values() if isinstance(argument, dict) else argument))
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
