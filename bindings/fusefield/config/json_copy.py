"""A lasting copy of a configuration, whatever kind of mapping it came in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fusefield.config.section import MAX_NESTING, as_number
from fusefield.errors import ConfigError

MAX_VALUES = 2**19  # more than a file can hold
_MAX_DEPTH = 2 * MAX_NESTING + 4  # a nested section may sit in a list
_MAX_ARRAY_SIZE = 2**16


def json_copy(config: object, path: str = "the configuration") -> Any:
    """`config` in dicts, lists, strings and Python's numbers, for one that has been parsed.

    What JSON cannot hold becomes None. Only a key without effect can have such a value.
    """
    count, ancestors = itertools.count(1), set[int]()

    def copy(value: Any) -> Any:
        if next(count) > MAX_VALUES:  # shared references can make a small object endless
            raise ConfigError(f"{path} may hold at most {MAX_VALUES:,} values")
        if isinstance(value, str | bool):
            return value
        if len(ancestors) > _MAX_DEPTH or id(value) in ancestors:
            return None
        ancestors.add(id(value))
        copied = copy_contents(value)
        ancestors.remove(id(value))
        return copied

    def copy_contents(value: Any) -> Any:
        if isinstance(value, Mapping):
            keys = (key for key in value if isinstance(key, str))
            return {key: copy(item) for key, item in _readable_items(value, keys)}
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            return [copy(item) for _, item in _readable_items(value, range(len(value)))]
        if hasattr(value, "tolist") and hasattr(value, "shape"):  # NumPy's and PyTorch's values
            values = value.tolist() if math.prod(value.shape) <= _MAX_ARRAY_SIZE else None
            if type(values) is not type(value):  # a long double stays what it is
                return copy(values)
        return as_number(value)

    return copy(config)


def _readable_items(container: Any, keys: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for key in keys:
        try:
            value = container[key]
        except Exception:  # OmegaConf's, for a value that is missing or cannot be resolved
            continue
        yield key, value
