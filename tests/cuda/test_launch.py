"""`pack_arguments` against the layout that C gives the same struct."""

import ctypes
import random

import pytest

from fusefield.cuda.launch import Int64, Slot, pack_arguments, template


def random_arguments(rng, depth=0):
    makers = [
        lambda: Slot(rng.randrange(9), rng.randrange(-999, 999)),
        lambda: Int64(rng.randrange(-(2**63), 2**63)),
        lambda: rng.randrange(-(2**31), 2**32),
        lambda: rng.uniform(-1, 1),
    ]
    if depth < 3:
        makers += [lambda: random_arguments(rng, depth + 1)] * 2
    return tuple(rng.choice(makers)() for _ in range(rng.randint(1, 4)))


def as_c(argument):
    """The argument as a ctypes object, and where C puts its slots."""
    if isinstance(argument, Slot):
        return ctypes.c_int64(argument.offset), [(0, argument.index)]
    if isinstance(argument, Int64):
        return ctypes.c_int64(argument.value), []
    if not isinstance(argument, tuple):
        return (ctypes.c_float if isinstance(argument, float) else ctypes.c_uint32)(argument), []
    members, slots_of_members = zip(*map(as_c, argument), strict=True)
    fields = [(f"member{i}", type(member)) for i, member in enumerate(members)]
    struct = type("Args", (ctypes.Structure,), {"_fields_": fields})
    slots = [
        (getattr(struct, name).offset + position, index)
        for (name, _), own in zip(fields, slots_of_members, strict=True)
        for position, index in own
    ]
    return struct(*members), slots


@pytest.mark.parametrize("seed", range(20))
def test_arguments_are_laid_out_as_in_c(seed):
    arguments = random_arguments(random.Random(seed))
    struct, slots = as_c(arguments)
    assert pack_arguments(arguments)[:2] == (bytes(struct), slots)


def test_templates_are_spelled_as_in_cpp():
    assert template("Grid", "half", 3, True, template("Mode", False)) == (
        "Grid<half, 3, true, Mode<false>>"
    )
