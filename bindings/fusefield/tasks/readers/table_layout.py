"""How a table of text is laid out: what separates its cells, and where its samples begin."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusefield.tasks.readers.table_numbers import TRUTHS, is_missing, is_number

SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|", "space": " "}
SURVEYED_LINES = 1000
_FIGURE = re.compile(r"[\W\d]*\d[\W\d]*")  # such as 5% or (1.5), which no column is named
_DECIMALS = re.compile(r"\d[.,]\d")


class Row(NamedTuple):
    line: int
    cells: list[str]
    n_lines: int


@dataclass(frozen=True)
class Layout:
    separator: str
    header: Row | None
    first_line: int
    """Of the samples."""
    names: list[str]
    """One for each column, and empty where it has none."""
    filled: list[int]
    """The columns that hold data, which a column of row numbers does not."""
    words: list[int]
    """Those of them with remarks or labels."""


def rows_of(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Without the empty ones."""
    if separator == "space":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=SEPARATORS[separator], skipinitialspace=True)
    line = 1
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if any(cells):
            yield Row(line, cells, reader.line_num + 1 - line)
        line = reader.line_num + 1


def is_comment(row: Row) -> bool:
    start = row.cells[0]
    if not start.startswith(("#", "%", "//")) or is_missing(start):
        return False
    # A spreadsheet's errors begin so too, and so may a label.
    is_error = start.endswith(("!", "?")) and start.isupper()
    return not (is_error or (start[1:].isdecimal() and len(row.cells) > 1))


def find_layout(lines: Sequence[str], separator: str | None, header_line: int | None) -> Layout:
    separator = separator or _find_separator(lines)
    rows = list(rows_of(lines, separator))
    body = [
        row
        for row in rows
        if _count_numbers(row) and not is_comment(row) and row.line > (header_line or 0)
    ]
    if not body:
        raise ValueError("it has no rows of numbers")
    # A title's lines are first, so of equally common widths the later counts.
    width = Counter(len(row.cells) for row in reversed(body)).most_common(1)[0][0]
    body = [row for row in body if len(row.cells) == width]
    numeric = [i for i in range(width) if _is_mostly_numbers(row.cells[i] for row in body)]
    filled = [i for i in range(width) if any(row.cells[i] for row in body)]
    if not numeric:
        raise ValueError("none of its columns holds numbers")

    if header_line is None:
        header, first_line = _find_header(rows, body, numeric, filled, separator)
    else:
        header = next((row for row in rows if row.line == header_line), None)
        if header_line and not header:
            raise ValueError(f"data.header_line is {header_line}, but that line is empty")
        first_line = header_line + 1
    names = _names_in(header) if header else []
    if header and any(names[width:]):
        raise ValueError(_other_width(header, names, width))
    names = [*names, *[""] * width][:width]
    filled = [i for i in range(width) if i in filled or names[i]]
    if header and not names[0] and any(names) and _numbers_the_rows(body):
        filled.remove(0)  # as pandas and R write it
    words = [i for i in filled if _are_words([row.cells[i] for row in body])]
    return Layout(separator, header, first_line, names, filled, words)


def _find_header(
    rows: list[Row], body: list[Row], numeric: list[int], filled: list[int], separator: str
) -> tuple[Row | None, int]:
    """Also returns the line from which on all must be samples."""
    width = len(body[0].cells)

    def is_sample(row: Row) -> bool:
        cells = [row.cells[i] for i in numeric]
        return all(is_number(each) or is_missing(each) for each in cells)

    first = next(filter(is_sample, body), body[-1])
    if _numbers_the_columns(first, body):
        return first, first.line + 1
    above = [row for row in rows if row.line < first.line]

    def could_name(row: Row) -> bool:
        names = _names_in(row)
        n_named = sum(bool(name) for name in names[:width])
        is_whole = len(names) > max(filled) and not any(names[width:])
        return is_whole and n_named >= min(len(filled), max(len(filled) - 1, 2))

    def is_text(row: Row) -> bool:
        cells = (cell for i, cell in enumerate(_names_in(row)) if i in numeric)
        return not any(is_number(cell) or _FIGURE.fullmatch(cell) for cell in cells)

    headers = [row for row in above if could_name(row) and is_text(row)]
    if headers:
        # Under the names may be a row of units.
        is_bracketed = all(cell[:1] in "([" for cell in headers[-1].cells)
        repeats = len(set(filter(None, headers[-1].cells))) < sum(map(bool, headers[-1].cells))
        has_units = len(headers) > 1 and (is_bracketed or repeats or len(filled) > 2)
        return headers[-2 if has_units else -1], headers[-1].line + 1
    last = next((row for row in reversed(above) if not is_comment(row)), None)
    if last and not is_text(last) and (could_name(last) or _count_numbers(last) > 1):
        if all(is_number(cell) or is_missing(cell) for cell in last.cells):
            return None, last.line  # a sample of another width, which is reported as such
        raise ValueError(
            f"line {last.line} is neither plain text nor plain numbers; if it is the header, add"
            f" --set data.header_line={last.line}, and otherwise mend or remove it"
        )
    if last and separator != "space" and sum(map(bool, last.cells)) > 1 and is_text(last):
        raise ValueError(_other_width(last, last.cells, width))
    return None, first.line


def _other_width(header: Row, names: list[str], width: int) -> str:
    n_names = len(list(itertools.dropwhile(lambda name: not name, reversed(names))))
    return (
        f"line {header.line} names {n_names} columns, but the rows have {width} cells; name each"
        " column, and put quotes around numbers with a comma in them"
    )


def _names_in(header: Row) -> list[str]:
    """NumPy writes its header as a comment."""
    first, *others = header.cells
    if not is_comment(header):
        return header.cells
    name = first.lstrip("#%/ ")
    return [name, *others] if name else others


def _numbers_the_columns(row: Row, body: list[Row]) -> bool:
    """pandas names the columns of an array 0, 1, 2 and so on."""
    cells = row.cells[1:] if not row.cells[0] else row.cells
    if len(body) < 2 or cells != [str(i) for i in range(len(cells))]:
        return False
    others = (each.cells[-len(cells) :] for each in body if each is not row)
    has_integers = any(cell.isdecimal() for each in others for cell in each)
    return not row.cells[0] or not has_integers


def _numbers_the_rows(body: list[Row]) -> bool:
    cells = [row.cells[0] for row in body if row.cells[0]]
    return bool(cells) and all(cell.isdecimal() or not is_number(cell) for cell in cells)


def _find_separator(lines: Sequence[str]) -> str:
    merits = {separator: _merit(lines, separator) for separator in SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    # Between tabs a label such as "Site 12" is one cell, though a space would free its number.
    (tab_digits, tab_rows), (space_digits, space_rows) = merits["tab"], merits["space"]
    suits_tabs = 2 * tab_digits >= space_digits and tab_rows >= space_rows
    return "tab" if best == "space" and suits_tabs else best


def _merit(lines: Sequence[str], separator: str) -> tuple[int, int]:
    """The digits that a separator leaves in numbers, and the rows that it makes equally wide."""
    try:
        rows = [row for row in rows_of(lines, separator) if len(row.cells) > 1]
    except csv.Error:
        return 0, 0
    if separator == "space":  # such a row has another separator, and a space within a cell
        rows = [row for row in rows if not any(map(_has_separator, row.cells))]
    numbers = (cell for row in rows for cell in row.cells if is_number(cell))
    n_digits = sum(character.isdecimal() for cell in numbers for character in cell)
    widths = Counter(len(row.cells) for row in rows)
    return n_digits, max(widths.values(), default=0)


def _has_separator(cell: str) -> bool:
    return any(each in cell for each in ",;|") and not is_number(cell)


def _are_words(cells: Sequence[str]) -> bool:
    """Such as names, and unlike 5 kg or USD 1.50."""
    given = [cell for cell in cells if not (is_missing(cell) or cell.lower() in TRUTHS)]
    n_words = sum(cell[0].isalpha() and not _DECIMALS.search(cell) for cell in given)
    return 2 * n_words > len(given) and not any(map(is_number, given))


def _count_numbers(row: Row) -> int:
    return sum(map(is_number, row.cells))


def _is_mostly_numbers(cells: Iterable[str]) -> bool:
    given = [is_number(cell) for cell in cells if not is_missing(cell)]
    return any(given) and 2 * sum(given) >= len(given)
