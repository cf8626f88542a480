"""Configuration files, and their inheritance through "parent"."""

import json
import os
import reprlib
from functools import reduce
from pathlib import Path
from typing import Any

from fusefield.config.commented_json import parse_commented_json
from fusefield.errors import ConfigError

MAX_FILE_BYTES = 2**20
MAX_PARENTS = 32
_QUOTED_CHARACTERS = 20


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a JSON configuration, which may have comments and trailing commas, into a plain dict.

    A top-level `"parent"` names another file, relative to this one. This file is then applied to
    that one as an RFC 7386 patch: objects merge, `null` removes a key, and anything else replaces.

    Args:
        path: The file. One that is missing, unreadable or malformed raises `ConfigError`.

    Example:
        >>> fusefield.load_config("data/config_hash.json")["encoding"]["otype"]
        'HashGrid'
    """
    lineage = [Path(path)]
    configs = [_read_object(lineage[0])]
    while "parent" in configs[-1]:
        lineage.append(_locate_parent(configs[-1].pop("parent"), lineage))
        configs.append(_read_object(lineage[-1]))
    return reduce(_merge_patch, reversed(configs))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the configuration: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: a configuration may have at most {MAX_FILE_BYTES:,} bytes")
    try:
        config = parse_commented_json(data)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, {_describe(error)}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds {reprlib.repr(config)}, but must hold an object {{...}}")
    return config


def _describe(error: json.JSONDecodeError) -> str:
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + _QUOTED_CHARACTERS].partition("\n")[0]
    end = "the end of the line" if error.pos < len(error.doc) else "the end of the file"
    return (
        f"line {error.lineno}, column {error.colno}: {problem}, at {repr(found) if found else end}"
    )


def _locate_parent(name: object, lineage: list[Path]) -> Path:
    """The file that the last of `lineage` calls its parent."""
    child = lineage[-1]
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{child}: parent is {reprlib.repr(name)}, but must be a file name")
    parent = child.parent / name
    if not os.path.isfile(parent):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        raise ConfigError(f"{child}: parent is {name!r}, but there is no file {str(parent)!r}")
    if any(parent.samefile(descendant) for descendant in lineage):
        cycle = " -> ".join(str(file) for file in [*lineage, parent])
        raise ConfigError(f"{child}: the parents form a cycle: {cycle}")
    if len(lineage) > MAX_PARENTS:
        raise ConfigError(f"{lineage[0]}: a chain of parents may have at most {MAX_PARENTS} files")
    return parent


def _merge_patch(target: object, patch: dict[str, Any]) -> dict[str, Any]:
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merge_patch(merged.get(key), value)
        else:
            merged[key] = value
    return merged
