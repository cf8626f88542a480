"""Nestings of tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, each) for each in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if _is_record(tree):
        record = copy.copy(tree)
        for name, value in _fields_of(tree).items():
            object.__setattr__(record, name, map_leaves(function, value))  # it may be frozen
        return record
    return function(tree)


def flatten(tree: Any, leaves: list[Any]) -> Hashable:
    """Appends the leaves in the order of `map_leaves`, and returns the nesting's outline."""
    if isinstance(tree, tuple | list):
        return type(tree), *(flatten(each, leaves) for each in tree)
    if isinstance(tree, dict) or _is_record(tree):
        members = tree if isinstance(tree, dict) else _fields_of(tree)
        return type(tree), *((key, flatten(value, leaves)) for key, value in members.items())
    leaves.append(tree)
    return None


def _is_record(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
