"""The keys of a data section that say what a file does not say of itself."""

import re
from dataclasses import asdict
from typing import Any

from fusefield.config.section import Section
from fusefield.tasks.data import MAX_AXES
from fusefield.tasks.readers import Options, raw
from fusefield.tasks.readers.arrays import MAX_CHANNELS
from fusefield.tasks.readers.columns import Column, TableOptions
from fusefield.tasks.readers.table_layout import SEPARATORS
from fusefield.tasks.readers.table_numbers import DECIMAL_MARKS
from fusefield.tasks.variants import Config

SIDE_SEPARATORS = "[xX,\N{MULTIPLICATION SIGN}]"
_RAW_KEYS = ("shape", "dtype", "channels", "byte_order", "offset")
_TABLE_KEYS = ("inputs", "targets", "separator", "decimal", "header_line")


def parse_options(keys: Section, given: Config) -> tuple[Options, Config]:
    """Also returns the keys that are in use, as an experiment file has them."""
    # Lists, since asking for each key makes it a known one.
    layout = _layout(keys, given) if [key for key in _RAW_KEYS if key in keys] else None
    table = _table(keys, given) if [key for key in _TABLE_KEYS if key in keys] else None
    series = keys.integer("series", None) if "series" in keys else None
    used = {**(asdict(layout) if layout else {}), **(asdict(table) if table else {})}
    stored = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in (used | {"series": series}).items()
        if value not in (None, ())
    }
    return Options(layout, table, series), stored


def _layout(keys: Section, given: Config) -> raw.RawLayout:
    sides = given.get("shape")
    if isinstance(sides, str):
        parts = (part.strip() for part in re.split(SIDE_SEPARATORS, sides))
        sides = [int(part) if part.isdecimal() else None for part in parts]
    if not (isinstance(sides, list) and 2 <= len(sides) <= MAX_AXES and all(map(_is_count, sides))):
        raise keys.error("shape", f"be 2 to {MAX_AXES} lengths, x first, such as 256x256x128")
    return raw.RawLayout(
        tuple(sides),
        keys.choice("dtype", None, raw.TYPES),
        keys.integer("channels", 1, 1, MAX_CHANNELS),
        keys.choice("byte_order", "little", raw.BYTE_ORDERS),
        keys.integer("offset", 0, 0, 2**62),
    )


def _table(keys: Section, given: Config) -> TableOptions:
    return TableOptions(
        _columns(keys, "inputs", given),
        _columns(keys, "targets", given),
        keys.choice("separator", None, SEPARATORS) if "separator" in keys else None,
        keys.choice("decimal", None, DECIMAL_MARKS) if "decimal" in keys else None,
        keys.integer("header_line", None) if "header_line" in keys else None,
    )


def _columns(keys: Section, key: str, given: Config) -> tuple[Column, ...]:
    value = given.get(key, [])
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    found = value if isinstance(value, list) else [value]
    if not all(_is_count(each) or (isinstance(each, str) and each) for each in found):
        raise keys.error(key, "be names of columns, or their numbers from 1")
    return tuple(found)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
