"""Typed, checked access to one JSON object of a configuration."""

from __future__ import annotations

import copy
import difflib
import itertools
import math
import numbers
import operator
import reprlib
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from fusefield.errors import ConfigError

MAX_NESTING = 32
MAX_PARTS = 1024
_MAX_WARNINGS = 32
INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)

Point = tuple[float, ...]


def to_float32(value: float) -> float:
    """The nearest float32, or infinity beyond its range."""
    if abs(value) > FLOAT32_MAX:
        return math.inf if value > 0 else -math.inf
    return float(np.float32(value))


class _BriefRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print very long integers."""
        return super().repr_int(x, level) if x.bit_length() < 1024 else "a huge integer"


_brief = _BriefRepr()
_brief.maxlevel = 3


def _folded(name: str) -> str:
    return name.replace(" ", "").replace("_", "").casefold()


class Section:
    """One object of a configuration, and its path for error messages.

    A section remembers the keys that were asked for, so `warn_about_unknown_keys` needs no list.
    A default of None makes a key required.
    """

    def __init__(self, values: object, path: str, parent: Section | None = None) -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f"{path} is {_brief.repr(values)}, but must be an object (a dict)")
        self._depth: int = parent._depth + 1 if parent else 0
        if self._depth > MAX_NESTING:
            raise ConfigError(f"{path} is nested more than {MAX_NESTING} deep")
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count(1)
        if next(self._numbers) > MAX_PARTS:
            raise ConfigError(
                f"{path}: a configuration's section may have at most {MAX_PARTS} parts"
            )
        self.path = path
        self._values: Mapping[Any, Any] = values
        self._known_keys: set[str] = set()

    def __contains__(self, key: str) -> bool:
        self._known_keys.add(key)
        return key in self._values

    def error(self, key: str, requirement: str) -> ConfigError:
        """An error that reads "<path>.<key> is <value>, but must <requirement>"."""
        found = _brief.repr(self._values[key]) if key in self._values else "not given"
        return ConfigError(f"{self.path}.{key} is {found}, but must {requirement}")

    def integer(
        self, key: str, default: int | None, minimum: int = 0, maximum: int = INT32_MAX
    ) -> int:
        """As in tiny-cuda-nn, a real is truncated."""
        value = self._number(key, default)
        if value is None or not minimum <= value < maximum + 1:
            raise self.error(key, f"be an integer from {minimum} to {maximum}")
        return int(value)

    def real(
        self,
        key: str,
        default: float | None,
        *,
        minimum: float = -math.inf,
        maximum: float = math.inf,
        above: float = -math.inf,
        below: float = math.inf,
    ) -> float:
        """The value rounded to float32. `minimum` and `maximum` are inclusive."""
        number = self._number(key, default)
        value = math.nan if number is None else to_float32(number)
        if not (minimum <= value <= maximum and above < value < below):
            bounds = {"at least": minimum, "at most": maximum, "above": above, "below": below}
            stated = " and".join(f" {w} {b:g}" for w, b in bounds.items() if math.isfinite(b))
            raise self.error(key, f"be a finite number{stated}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool | np.bool_):
            raise self.error(key, "be true or false")
        return bool(value)

    def choice(self, key: str, default: str | None, options: Iterable[str]) -> str:
        """The option that the value spells, whatever its case, spaces and underscores."""
        value = self._get(key, default)
        by_spelling = {_folded(option): option for option in options}
        if not isinstance(value, str) or _folded(value) not in by_spelling:
            raise self.error(key, f"be one of {', '.join(by_spelling.values())}")
        return by_spelling[_folded(value)]

    def indices(self, key: str, end: int) -> tuple[int, ...]:
        """A list of different integers from 0 to `end` - 1, empty if absent."""
        items = self._list(key, ())
        if items is None or len(items) > end:
            items = [None]
        given = (as_number(item) for item in items)
        found = tuple(int(n) for n in given if n is not None and 0 <= n < end and n % 1 == 0)
        if len(set(found)) < len(items):
            raise self.error(key, f"be a list of different integers from 0 to {end - 1}")
        return found

    def corners(self, key: str, n_dims: int) -> tuple[Point, Point]:
        """A box, as its lowest and its highest corner, rounded to float32."""
        rows = self._list(key, None)
        if rows is not None and len(rows) == 2:
            lows, highs = (_as_point(row, n_dims) for row in rows)
            if lows and highs and all(map(operator.lt, lows, highs)):
                return lows, highs
        form = f"two lists of {n_dims} finite numbers"
        raise self.error(key, f"be [[low, ...], [high, ...]]: {form}, each low below its high")

    def along_axes(self, keys: Iterable[str], n_axes: int) -> list[Section]:
        """This section for each axis, where those keys may be lists with a value for each."""
        lists = {key: items for key in keys if (items := self._list(key, None)) is not None}
        for key, items in lists.items():
            if len(items) != n_axes:
                raise self.error(key, f"be a number, or a list of {n_axes}: one for each input")
        sections = [copy.copy(self) for _ in range(n_axes)]
        for axis, section in enumerate(sections):
            own = {key: items[axis] for key, items in lists.items()}
            section._values = ChainMap(own, cast(Any, self._values))
        return sections

    def child(self, key: str) -> Section:
        """A nested object, empty if absent."""
        return Section(self._get(key, {}), f"{self.path}.{key}", self)

    def children(self, key: str) -> list[Section]:
        """A required, non-empty list of objects."""
        items = self._list(key, None)
        if items is None or not len(items):
            raise self.error(key, "be a non-empty list of objects")
        return [Section(item, f"{self.path}.{key}[{i}]", self) for i, item in enumerate(items)]

    def warn_about_unknown_keys(self) -> None:
        unknown = [key for key in self._values if key not in self._known_keys]
        for key in unknown[:_MAX_WARNINGS]:
            name = key[:80] if isinstance(key, str) else _brief.repr(key)
            nearest = difflib.get_close_matches(name, self._known_keys, n=1, cutoff=0)
            hint = f"; the nearest known key is {nearest[0]!r}" if nearest else ""
            self.warn(name, f"is unknown and has no effect{hint}")
        if len(unknown) > _MAX_WARNINGS:
            self.warn("*", f"has {len(unknown) - _MAX_WARNINGS:,} more unknown keys")

    def warn(self, key: str, problem: str) -> None:
        # Python shows a warning once per text and place, so the place is always this one.
        warnings.warn(f"{self.path}.{key} {problem}", stacklevel=1)

    def _get(self, key: str, default: object) -> Any:
        return self._values[key] if key in self else default

    def _list(self, key: str, default: object) -> Sequence[Any] | None:
        return _as_list(self._get(key, default))

    def _number(self, key: str, default: float | None) -> float | None:
        return as_number(self._get(key, default))


def _as_list(items: Any) -> Sequence[Any] | None:
    if getattr(items, "ndim", 0):  # NumPy arrays and tensors
        return cast(Sequence[Any], items)
    return items if isinstance(items, Sequence) and not isinstance(items, str | bytes) else None


def _as_point(value: Any, n_dims: int) -> Point | None:
    items = _as_list(value)
    if items is None or len(items) != n_dims:
        return None
    point = tuple(math.nan if n is None else to_float32(n) for n in map(as_number, items))
    return point if all(map(math.isfinite, point)) else None


def as_number(value: Any) -> float | None:
    """None for all but finite real numbers."""
    if getattr(value, "shape", None) == ():  # NumPy scalars and 0-d tensors
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    try:
        is_finite = math.isfinite(value)
    except OverflowError:
        return None
    if isinstance(value, int):
        return value
    return float(value) if is_finite else None
