"""A launch serves several levels or matrices at once, from an array of jobs of a fixed length."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from fusefield.cuda.launch import Argument, ceil_div

MAX_LEVELS_PER_LAUNCH = 16
NO_BLOCK = 2**31 - 1  # the `first_block` of a job that only fills an array

Item = TypeVar("Item")


def in_launches(
    items: Sequence[Item], size: int = MAX_LEVELS_PER_LAUNCH
) -> Iterator[Sequence[Item]]:
    """As few runs of at most `size` as possible, about equally long."""
    n_runs = ceil_div(len(items), size)
    for i in range(n_runs):
        yield items[len(items) * i // n_runs : len(items) * (i + 1) // n_runs]


def fill_array(jobs: Sequence[Argument], length: int = MAX_LEVELS_PER_LAUNCH) -> Argument:
    """A fixed-size array. No block reads the copies that fill it up."""
    return (*jobs, *[jobs[0]] * (length - len(jobs)))
