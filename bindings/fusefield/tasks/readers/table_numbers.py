"""The cells of a table as numbers, with a decimal point or a decimal comma, and ISO dates."""

import math
import re
from collections.abc import Sequence
from datetime import datetime, timezone

import numpy as np

from fusefield.tasks.data import Array

DECIMAL_MARKS = ("point", "comma")
TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none"])
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[-+:.\dZ]*)?", re.ASCII)
_MINUS = "\N{MINUS SIGN}"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{other}{_SPACES}])\d{{3}}(\1\d{{3}})*"
    digits = rf"(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[-+{_MINUS}]?(?:(?:{digits})(?:[eE][-+]?\d+)?|[iI]nf)", re.ASCII)


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_TO_PYTHON = {
    "point": str.maketrans(_MINUS, "-", f",{_SPACES}"),
    "comma": str.maketrans(f"{_MINUS},", "-.", f".{_SPACES}"),
}
_NOT_PLAIN = {
    "point": re.compile(r"[^-+\d.eE]", re.ASCII),
    "comma": re.compile(r"[^-+\d,eE]", re.ASCII),
}


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    return bool(marks_that_suit(cell)) or _as_seconds(cell) is not None


def marks_that_suit(cell: str) -> list[str]:
    return [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]


def as_number(cell: str, mark: str) -> float | None:
    """NaN if it is missing, and None if it is text."""
    if _PATTERNS[mark].fullmatch(cell):
        return float(cell.translate(_TO_PYTHON[mark]))
    return math.nan if is_missing(cell) else TRUTHS.get(cell.lower(), _as_seconds(cell))


def as_plain_numbers(cells: Sequence[str], mark: str) -> Array | None:
    """Quick, but None unless each cell is a number without groups of digits."""
    if _NOT_PLAIN[mark].search("".join(cells)):
        return None
    try:
        plain = cells if mark == "point" else [cell.replace(",", ".") for cell in cells]
        return np.fromiter(map(float, plain), np.float64, len(cells))
    except ValueError:
        return None


def _as_seconds(cell: str) -> float | None:
    """Since 1970, in UTC unless it names a zone. Other ways to write a date are ambiguous."""
    if not _MOMENT.fullmatch(cell):
        return None
    try:
        moment = datetime.fromisoformat(cell.replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
