"""One run's settings: checked, and with every default filled in."""

from __future__ import annotations

import functools
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fusefield.config.section import Section
from fusefield.errors import ConfigError
from fusefield.optimizers.rule import shortest_decimal
from fusefield.resources import DATA_DIR
from fusefield.tasks.captures.reading import Capture, read_capture
from fusefield.tasks.data import Data, slabs
from fusefield.tasks.kinds import KINDS, Kind, Reader, Source, kind_to_read
from fusefield.tasks.readers import read_data
from fusefield.tasks.variants import Config, Variant

PHOTOGRAPH = DATA_DIR / "astronaut.png"
MAX_STEPS = 10**9
MAX_BATCH = 2**24
DEFAULT_BATCH = {"cuda": 2**18, "cpu": 2**13}
# A report waits for a GPU to finish its queue, so there they must be rare.
_DEFAULT_REPORTS = {"cuda": 25, "cpu": 100}
_MAX_STEPS_BETWEEN_REPORTS = 1000
# Runs that differ in these could not be compared.
_SHARED_SCHEDULE_KEYS = ("steps", "batch")


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    cool_down: float
    report_every: int
    checkpoint_seconds: float


@dataclass(frozen=True)
class Choices:
    """What a stored run chose where its settings were open. Today's defaults may differ."""

    settings: dict[tuple[str, str], Config] = field(default_factory=dict)
    """By the kind of data, and the section "data" or "schedule"."""
    model_follows_data: bool = True
    """If not, it has the bundled configuration, and the modules' default for a grid's scale."""

    @staticmethod
    def of(stored: Config, model_follows_data: bool) -> Choices:
        """From a run's `Experiment.to_json`."""
        kind, data = stored["data"]["kind"], stored["data"]
        kept = {key: data[key] for key in KINDS[kind].chosen_keys("cpu") if key in data}
        settings = {(kind, "data"): kept, (kind, "schedule"): stored["schedule"]}
        return Choices(settings, model_follows_data)

    def shared(self, given: Config) -> Choices:
        """Those that the other runs of a sweep adopt. What was `given` was not chosen."""
        settings = {}
        for (kind, name), chosen in self.settings.items():
            keys = set(_SHARED_SCHEDULE_KEYS if name == "schedule" else chosen)
            keys -= set(given[name] if isinstance(given.get(name), dict) else ())
            settings[kind, name] = {key: chosen[key] for key in keys}
        return Choices(settings, self.model_follows_data)

    def __or__(self, later: Choices) -> Choices:
        places = self.settings | later.settings
        settings = {place: self.made(*place) | later.made(*place) for place in places}
        return Choices(settings, self.model_follows_data and later.model_follows_data)

    def made(self, kind: str, section: str) -> Config:
        return self.settings.get((kind, section), {})


@dataclass(frozen=True)
class Experiment:
    path: Path
    kind: str
    reading: Config
    """The keys of the data section, apart from those two."""
    inputs: Sequence[Path]
    sections: Config
    schedule: Schedule
    seed: int
    model_follows_data: bool

    def to_json(self) -> Config:
        """An experiment file that repeats this run."""
        data = {"path": str(self.path.resolve()), "kind": self.kind, **self.reading}
        schedule = asdict(self.schedule)
        return {"data": data, **self.sections, "schedule": schedule, "seed": self.seed}


def caching_reader() -> Reader:
    """Keeps the last file, which is usually the only one of a sweep."""

    @functools.lru_cache(maxsize=1)
    def read(path: Path, kind: str | None, **options: Any) -> Data | Capture:
        return (
            read_capture(path, **options) if kind == "capture" else read_data(path, kind, **options)
        )

    return read


def resolve(
    variant: Variant, read: Reader, device_type: str, choices: Choices
) -> tuple[Experiment, Data | Capture]:
    with naming(variant):
        data, path, reading = _read(variant.config().get("data", {}), read, device_type, choices)
        kind, follows_data = KINDS[data.kind], choices.model_follows_data
        config = variant.config(kind.default_sections(data, reading, follows_data))
        config = {key: config[key] for key in config if key not in kind.ignored_sections}
        top = Section({key: config[key] for key in config if key != "data"}, "config")
        top.child("data")  # read above, but a misspelling of it should be told its name
        sections: Config = {name: config[name] if name in top else {} for name in kind.sections}
        schedule = config["schedule"] if "schedule" in top else {}
        seed = top.integer("seed", 1337, 0, 2**32 - 1)
        # A misspelt section would otherwise give way to the defaults unnoticed.
        top.warn_about_unknown_keys()
        kind.complete(sections, data, reading, follows_data)
        experiment = Experiment(
            path=path,
            kind=data.kind,
            reading=reading,
            inputs=kind.files(data, path),
            sections=sections,
            schedule=_parse_schedule(
                schedule, kind, device_type, choices.made(data.kind, "schedule")
            ),
            seed=seed,
            model_follows_data=follows_data,
        )
        return experiment, data


def _read(
    given: Any, read: Reader, device_type: str, choices: Choices
) -> tuple[Data | Capture, Path, Config]:
    given = {"path": given} if isinstance(given, str) else given
    keys = Section(given, "data")
    name = given["path"] if "path" in keys else str(PHOTOGRAPH)
    if not isinstance(name, str) or not name:
        raise keys.error("path", "be a file name")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises on ~unknown)
    named = keys.choice("kind", None, KINDS) if "kind" in keys else None
    kind = kind_to_read(path, named)
    chosen = KINDS[kind].chosen_keys(device_type) | choices.made(kind, "data")
    data, reading = KINDS[kind].read(Source(path, named, given, keys, chosen), read)
    keys.warn_about_unknown_keys()
    return data, path, reading


@contextmanager
def naming(variant: Variant) -> Iterator[None]:
    """Adds the file and the place in its sweep to a ConfigError."""
    try:
        yield
    except ConfigError as error:
        place = [str(each) for each in (variant.source, variant.name) if each]
        raise ConfigError(": ".join([*place, str(error)])) from error


def checksum(data: Data | Capture) -> int:
    if isinstance(data, Capture):
        return data.checksum
    total = zlib.crc32(str(data).encode())
    for array in data.arrays.values():
        for slab in slabs(array):
            total = zlib.crc32(slab.data, total)
    return total


def _parse_schedule(config: Any, kind: Kind[Any], device_type: str, earlier: Config) -> Schedule:
    section, usual_steps = Section(config, "schedule"), kind.steps[device_type]
    steps = section.integer("steps", earlier.get("steps", usual_steps), 1, MAX_STEPS)
    batch = section.integer("batch", earlier.get("batch", DEFAULT_BATCH[device_type]), 1, MAX_BATCH)
    interval = min(math.ceil(steps / _DEFAULT_REPORTS[device_type]), _MAX_STEPS_BETWEEN_REPORTS)
    schedule = Schedule(
        steps=steps,
        batch=batch,
        cool_down=shortest_decimal(section.real("cool_down", 0.2, minimum=0, maximum=1)),
        report_every=section.integer("report_every", earlier.get("report_every", interval), 1),
        checkpoint_seconds=shortest_decimal(section.real("checkpoint_seconds", 300, minimum=0)),
    )
    section.warn_about_unknown_keys()
    return schedule
