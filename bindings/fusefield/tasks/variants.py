"""An experiment file, its overrides and its sweep, as a list of configurations to run."""

from __future__ import annotations

import copy
import itertools
import json
import math
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusefield.base.system import is_reserved
from fusefield.config.commented_json import parse_commented_json
from fusefield.config.files import load_config
from fusefield.errors import ConfigError
from fusefield.resources import DATA_DIR
from fusefield.tasks.inert_text import visible
from fusefield.tasks.output_folder import RESULT_NAMES
from fusefield.tasks.readers import formats

EXPERIMENTS_DIR = DATA_DIR / "experiments"
MAX_VARIANTS = 10_000
_MAX_FOLDER_NAME = 100
_MAX_FOLDER_BYTES = 250  # file systems allow 255, and a number may follow
_DATA_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".webp", ".gif", ".tif", ".tiff", ".exr", ".npy", ".npz", ".dcm"),
    *(*formats.NIFTI_SUFFIXES, *formats.ITK_SUFFIXES, *formats.VIDEO_SUFFIXES),
    *(".csv", ".tsv", ".xyz", ".raw"),
)

Config = dict[str, Any]
Assignment = tuple[str, Any]
"""A dotted path, and the value that replaces what is there. None removes the key."""


@dataclass(frozen=True)
class Variant:
    base: Config
    assignments: Sequence[Assignment] = ()
    source: Path | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """This variant's place on each axis of the sweep."""
    name: str = ""
    folder: str = ""

    def config(self, defaults: Config | None = None) -> Config:
        """`defaults` fill in for absent sections first, so that an assignment can adjust them."""
        config = copy.deepcopy({**(defaults or {}), **self.base})
        for path, value in self.assignments:
            assign(config, path, copy.deepcopy(value))
        return config


def bundled_experiments() -> list[str]:
    return sorted(path.stem for path in EXPERIMENTS_DIR.glob("*.json"))


def locate(path: Path) -> Path:
    """`path`, or else the bundled experiment of that name."""
    if not os.path.isfile(path) and str(path) in bundled_experiments():  # noqa: PTH113
        return EXPERIMENTS_DIR / f"{path}.json"
    if not os.path.exists(path) and not path.suffix:  # noqa: PTH110 (Path raises on long names)
        raise ConfigError(
            f"{path} is neither a file nor a bundled experiment"
            f" ({', '.join(bundled_experiments())})"
        )
    if formats.suffix_of(path) in _DATA_SUFFIXES:
        raise ConfigError(f"{path} is data, not a configuration; fit it with fusefield fit")
    return path


def parse_assignment(text: str) -> Assignment:
    """`path.to.key=value`, where the value is JSON, a number, or else a string."""
    path, equals, value = text.partition("=")
    path, value = path.strip(), value.strip()
    if not (path and equals and value):
        raise ConfigError(f"--set has {text!r}, but needs path.to.key=value")
    if value in ("True", "False"):
        return path, value == "True"
    if re.fullmatch(r"[+-]?(\d+\.|\.\d+)([eE][+-]?\d+)?", value):
        return path, float(value)
    try:
        # A file's name may contain what JSON takes for a comment.
        is_nested = value[0] in '[{"'
        return path, parse_commented_json(os.fsencode(value)) if is_nested else json.loads(value)
    except ValueError as error:
        if is_nested:
            raise ConfigError(f"--set {path}: {value} is not valid JSON: {error}") from None
        return path, value


def load_variants(path: Path, overrides: Sequence[Assignment]) -> list[Variant]:
    """One variant without labels, unless there is a sweep."""
    base = load_config(path)
    if "data" in base:
        base["data"] = _anchored("data", base["data"], _home_of(path, "data", "path"))
    sweep = base.pop("sweep", None)
    sweep = {} if sweep is None else sweep
    if not isinstance(sweep, dict):
        raise ConfigError(f"{path}: sweep is {reprlib.repr(sweep)}, but must be an object")
    homes = {axis: _home_of(path, "sweep", axis) for axis in sweep}
    rest = []
    for key, value in overrides:
        if key.partition(".")[0] == "sweep":
            _override_sweep(sweep, homes, key, value)
        else:
            rest.append((key, value))

    axes = {axis: _choices(axis, values, homes.get(axis, Path())) for axis, values in sweep.items()}
    for (key, _), axis in itertools.product(rest, axes):
        if isinstance(sweep[axis], list) and f"{axis}.".startswith(f"{key}."):
            raise ConfigError(
                f"{key} is set for all runs, which would undo the sweep over {axis};"
                f" change the list with --set 'sweep.{axis}=[...]'"
            )
    if (n_variants := math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise ConfigError(f"the sweep has {n_variants:,} runs; the limit is {MAX_VARIANTS:,}")

    prefixes = _prefixes(sweep)
    variants, folders = [], set(RESULT_NAMES)
    for choice in itertools.product(*(each.items() for each in axes.values())):
        labels = {axis: label for axis, (label, _) in zip(axes, choice, strict=True)}
        # Whole sections first, so that another axis can adjust them.
        swept = sorted((a for _, each in choice for a in each), key=lambda a: a[0].count("."))
        name = ", ".join(prefixes[axis] + label for axis, label in labels.items())
        folder = _unique(_folder_name(name), folders)
        variants.append(Variant(base, swept + rest, path, labels, visible(name), folder))
    return variants


def lineage(path: Path) -> Iterator[tuple[Path, Config]]:
    """A configuration that has been loaded and its ancestors, each with its own keys."""
    while path.is_file():  # a pipe cannot be read twice
        own = parse_commented_json(path.read_bytes())
        yield path, own
        if "parent" not in own:
            return
        path = path.parent / own["parent"]


def assign(config: Config, path: str, value: object) -> None:
    """A number in `path` picks from a list, as in `encoding.nested.0.n_bins`."""
    keys = re.sub(r"\[(\d+)\]", r".\1", path).split(".")
    if keys[0] == "data" and len(keys) > 1 and isinstance(config.get("data"), str):
        config["data"] = {"path": config["data"]}
    node: Any = config
    for depth, name in enumerate(keys):
        key: Any = name
        if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
            key = int(name)
        elif not (isinstance(node, dict) and name):
            raise ConfigError(
                f"cannot set {path}: {'.'.join(keys[:depth]) or 'the file'} is"
                f" {reprlib.repr(node)}, which has no {name!r}"
            )
        if depth + 1 < len(keys):
            node = node.setdefault(key, {}) if isinstance(node, dict) else node[key]
        else:
            node[key] = value
            if value is None:
                del node[key]


def _override_sweep(sweep: Config, homes: dict[str, Path], key: str, value: object) -> None:
    axis = key.partition(".")[2]
    if not axis:
        if not isinstance(value, dict | None):
            raise ConfigError(
                f"--set sweep is {reprlib.repr(value)}, but must be an object or null"
            )
        sweep.clear()
        homes.clear()
        sweep.update(value or {})
    elif "." in axis and isinstance(sweep.get(axis.partition(".")[0]), dict):
        assign(sweep, axis, value)
    elif value is None:
        if sweep.pop(axis, None) is None:
            raise ConfigError(f"--set {key}=null: the sweep has no axis {axis}")
    else:
        sweep[axis] = value
        homes.pop(axis, None)


def _choices(axis: str, values: object, home: Path) -> dict[str, list[Assignment]]:
    """The assignments of each label of one axis."""
    named: dict[str, Any]
    if isinstance(values, list):
        taken = set[str]()
        named = {_unique(_label(axis, value), taken): {axis: value} for value in values}
    else:
        named = values if isinstance(values, dict) else {}
    if not named or not all(isinstance(each, dict) for each in named.values()):
        raise ConfigError(
            f"sweep.{axis} is {reprlib.repr(values)}, but must be a list of values for the key"
            ' at that dotted path, or named settings such as {"wide": {"network.n_neurons": 128}}'
        )
    return {
        label: [(path, _anchored(path, value, home)) for path, value in settings.items()]
        for label, settings in named.items()
    }


def _label(axis: str, value: object) -> str:
    if isinstance(value, dict):
        return str(value.get("otype", value.get("path", "object")))
    if isinstance(value, str):
        return Path(value).name if axis in ("data", "data.path") else value
    return json.dumps(value)


def _prefixes(sweep: Config) -> dict[str, str]:
    """What precedes a label in a run's name: the last part of the path, if that is unambiguous."""
    ends = [axis.removesuffix(".otype").rpartition(".")[2] for axis in sweep]
    return {
        axis: "" if isinstance(values, dict) else f"{end if ends.count(end) == 1 else axis}="
        for (axis, values), end in zip(sweep.items(), ends, strict=True)
    }


def _folder_name(name: str) -> str:
    safe = re.sub(r"[^\w.=+-]+", "_", name)[:_MAX_FOLDER_NAME]
    safe = safe.encode()[:_MAX_FOLDER_BYTES].decode(errors="ignore").strip("._") or "run"
    return f"_{safe}" if is_reserved(safe) else safe


def _unique(name: str, taken: set[str]) -> str:
    """Some file systems ignore case."""
    candidates = itertools.chain([name], (f"{name}-{i}" for i in itertools.count(2)))
    free = next(each for each in candidates if each.casefold() not in taken)
    taken.add(free.casefold())
    return free


def _anchored(path: str, value: Any, home: Path) -> Any:
    """`value`, with a data file's name taken as relative to the folder `home`."""
    if path in ("data", "data.path") and isinstance(value, str) and value:
        return str(home / os.path.expanduser(value))  # noqa: PTH111 (Path raises on ~unknown)
    if path == "data" and isinstance(value, dict) and "path" in value:
        return {**value, "path": _anchored("data.path", value["path"], home)}
    return value


def _home_of(path: Path, section: str, key: str) -> Path:
    """The folder of the file that gives `section.key`: the one at `path`, or an ancestor."""
    for file, own in lineage(path):
        given = own.get(section, {})
        if not isinstance(given, dict) or key in given or "parent" not in own:
            return file.parent
    return Path()
