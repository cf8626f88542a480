"""Choosing the columns of a table, by name or by number."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusefield.tasks.errors import counted
from fusefield.tasks.readers.formats import folded_name

Column = str | int
"""Numbers count from 1."""
_MAX_LISTED = 20


@dataclass(frozen=True)
class TableOptions:
    inputs: tuple[Column, ...] = ()
    targets: tuple[Column, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    header_line: int | None = None


def choose(
    options: TableOptions, names: Sequence[str], usual: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The indices of the inputs and of the targets. What is not given comes from `usual`."""
    inputs, targets = (find(each, names) for each in (options.inputs, options.targets))
    targets = targets or [i for i in usual if i not in inputs][-1:]
    inputs = inputs or [i for i in usual if i not in targets]
    if twice := [i for i in inputs + targets if (inputs + targets).count(i) > 1]:
        raise ValueError(f"column {label(names, twice[0])} is chosen twice")
    if not (inputs and targets):
        raise ValueError(
            f"it has {counted(len(usual), 'column')}, which leaves none for the"
            f" {'targets' if inputs else 'inputs'}"
        )
    return inputs, targets


def find(columns: Sequence[Column], names: Sequence[str]) -> list[int]:
    return [_index(column, names) for column in columns]


def label(names: Sequence[str], index: int) -> str:
    return f"{index + 1} ({names[index]})" if names[index] else str(index + 1)


def _index(column: Column, names: Sequence[str]) -> int:
    """A name comes before a number, and its exact spelling before another case."""
    if isinstance(column, str):
        found = [i for i, name in enumerate(names) if name == column] or [
            i for i, name in enumerate(names) if folded_name(name) == folded_name(column)
        ]
        if len(found) > 1:
            raise ValueError(f"several of its columns are named {column}; choose by number")
        if found:
            return found[0]
    if str(column).isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    listed = ", ".join(label(names, i) for i in range(min(len(names), _MAX_LISTED)))
    more = ", ..." * (len(names) > _MAX_LISTED)
    raise ValueError(f"it has no column {column}; its columns are {listed}{more}")
