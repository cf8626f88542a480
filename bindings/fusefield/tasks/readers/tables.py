"""CSV, TSV and XYZ files, with a sample in each row."""

from __future__ import annotations

import io
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Samples
from fusefield.tasks.errors import counted
from fusefield.tasks.readers import columns, limits
from fusefield.tasks.readers import table_numbers as numbers
from fusefield.tasks.readers.columns import TableOptions
from fusefield.tasks.readers.table_layout import (
    SURVEYED_LINES,
    Row,
    find_layout,
    is_comment,
    rows_of,
)

_CELLS_AT_ONCE = 2**16
_MAX_LINE = 2**20
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


def read_table(file: BinaryIO, options: TableOptions) -> Samples:
    table = _Table(file, options)
    names, words = table.layout.names, table.layout.words
    inputs, targets = columns.choose(options, names, table.numeric)
    if words and not (options.inputs and options.targets):
        listed = ", ".join(columns.label(names, i) for i in words)
        warnings.warn(f"columns of words are left out: {listed}", stacklevel=1)
    values = _with_places(table.numbers(inputs + targets), inputs, names)
    labels = [names[i] or f"column {i + 1}" for i in inputs + targets]
    return Samples(values[:, : len(inputs)], values[:, len(inputs) :], labels)


def read_table_points(file: BinaryIO, names: Sequence[str]) -> Array:
    """The columns of those names if it has them all, and else every column."""
    table = _Table(file, TableOptions())
    own = [name or f"column {i + 1}" for i, name in enumerate(table.layout.names)]
    has_them = names and all(own.count(name) == 1 for name in names)
    chosen = [own.index(name) for name in names] if has_them else table.numeric
    return table.numbers(chosen, may_lack=False)


def _with_places(values: Array, inputs: Sequence[int], names: Sequence[str]) -> Array:
    """A sample that lacks an input lies nowhere."""
    is_missing = np.isnan(values[:, : len(inputs)])
    is_left_out = is_missing.any(axis=1)
    if not (n_left_out := int(is_left_out.sum())):
        return values
    worst = columns.label(names, inputs[int(is_missing.sum(axis=0).argmax())])
    lack = f"an input is missing in {n_left_out:,} of {counted(len(values), 'row')}"
    if 2 * n_left_out > len(values):
        raise ValueError(f"{lack}, most often in column {worst}; choose others with --inputs")
    warnings.warn(f"{lack}, most often in column {worst}; those are left out", stacklevel=1)
    kept: Array = values[~is_left_out]
    return kept


class _Table:
    def __init__(self, file: BinaryIO, options: TableOptions) -> None:
        limits.check_text(file)
        # Numbers are the same in most encodings, so a stray byte spoils a name at worst.
        self._text = io.TextIOWrapper(file, "utf-8-sig", "replace")
        self._options = options
        lines = list(itertools.islice(self._lines(), SURVEYED_LINES + (options.header_line or 0)))
        self.layout = find_layout(lines, options.separator, options.header_line)
        self.numeric = [i for i in self.layout.filled if i not in self.layout.words]

    def numbers(self, chosen: Sequence[int], may_lack: bool = True) -> Array:
        mark = self._options.decimal or self._decimal_mark(chosen)
        rows, pieces, last = self._samples(), [], None
        while some := list(itertools.islice(rows, max(_CELLS_AT_ONCE // len(chosen), 1))):
            piece = np.stack([self._column(some, i, mark, may_lack) for i in chosen], axis=1)
            pieces.append(piece)
            last = some[-1]
        if last is None:
            raise ValueError("it has no rows of numbers")
        if any(_SUMMARY.fullmatch(cell) for cell in last.cells):
            raise ValueError(f"line {last.line} sums up the others, and is no sample; remove it")
        return np.concatenate(pieces)

    def _lines(self) -> Iterator[str]:
        self._text.seek(0)
        while line := self._text.readline(_MAX_LINE):
            if "\0" in line:
                raise ValueError("it is not text in UTF-8; save it as CSV UTF-8")
            if len(line) == _MAX_LINE:
                raise ValueError(f"one of its lines is longer than {_MAX_LINE:,} characters")
            yield line

    def _samples(self) -> Iterator[Row]:
        layout = self.layout
        width, header = len(layout.names), layout.header and layout.header.cells
        empty = [i for i in range(1, width) if i not in layout.filled]
        if self._options.inputs and self._options.targets:
            empty = []
        for row in rows_of(self._lines(), layout.separator):
            # Files that were joined repeat their header.
            if row.line < layout.first_line or row.cells == header or is_comment(row):
                continue
            if row.n_lines > 1 and self._swallows_rows(row):
                raise ValueError(f"a quote that opens in line {row.line} is not closed there")
            n_cells = len(row.cells)
            if n_cells <= max(self.numeric, default=0) or any(row.cells[width:]):
                raise ValueError(
                    f"line {row.line} has {counted(n_cells, 'cell')} ({self._quoted(row)}), but the"
                    f" table has {width} columns; mend or remove it"
                )
            row.cells.extend([""] * (width - n_cells))
            if empty and (late := [i for i in empty if row.cells[i]]):
                raise ValueError(
                    f"column {late[0] + 1} has no name, and is empty until line {row.line}; choose"
                    " the columns with --inputs and --targets"
                )
            yield row

    def _swallows_rows(self, row: Row) -> bool:
        """A remark may have several lines, but none with the numbers of a sample."""
        further = [line for cell in row.cells for line in cell.split("\n")[1:]]
        rows = rows_of(further, self.layout.separator)
        n_numbers = max(sum(map(numbers.is_number, row.cells)), 2)
        return any(sum(map(numbers.is_number, each.cells)) >= n_numbers for each in rows)

    def _decimal_mark(self, chosen: Sequence[int]) -> str:
        """The first number that can be read in only one way decides."""
        doubtful = None
        for row in self._samples():
            for cell in (row.cells[i] for i in chosen):
                if "," not in cell and "." not in cell:
                    continue
                marks = numbers.marks_that_suit(cell)
                if len(marks) == 1:
                    return marks[0]
                # Points group digits only where commas cannot separate the cells.
                if marks and ("," in cell or self.layout.separator == "semicolon"):
                    doubtful = doubtful or (row.line, cell)
        if doubtful:
            raise ValueError(
                f"{doubtful[1]} in line {doubtful[0]} may have decimals or thousands; name the"
                " decimal mark with --set data.decimal=point or --set data.decimal=comma"
            )
        return "point"

    def _column(self, rows: Sequence[Row], index: int, mark: str, may_lack: bool) -> Array:
        cells = [row.cells[index] for row in rows]
        values = numbers.as_plain_numbers(cells, mark)
        if values is None:
            values = np.empty(len(cells))
            for i, (row, cell) in enumerate(zip(rows, cells, strict=True)):
                if (value := numbers.as_number(cell, mark)) is None:
                    raise ValueError(self._not_a_number(row, index, mark))
                values[i] = value
        is_bad = np.isinf(values) if may_lack else ~np.isfinite(values)
        if is_bad.any():
            row, name = rows[int(is_bad.argmax())], columns.label(self.layout.names, index)
            fault = "no value" if np.isnan(values[is_bad.argmax()]) else "an infinite value"
            raise ValueError(f"line {row.line} has {fault} in column {name}; mend or remove it")
        return values

    def _not_a_number(self, row: Row, index: int, mark: str) -> str:
        cell = row.cells[index]
        found = f"line {row.line} has {cell[:40]!r} in column"
        found += f" {columns.label(self.layout.names, index)}"
        if numbers.is_number(cell):
            return f"{found}, but the table has a decimal {mark}; write all numbers alike"
        return (
            f"{found}, which is not a number; mend that line, or choose other columns with"
            " --inputs and --targets"
        )

    def _quoted(self, row: Row) -> str:
        return repr(" | ".join(row.cells)[:60])
