"""One run's settings: checked, and with every default filled in."""

from __future__ import annotations

import functools
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fusefield.config.section import Section
from fusefield.errors import ConfigError
from fusefield.optimizers.rule import shortest_decimal
from fusefield.resources import DATA_DIR
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import ModelSpec, parse_network_model
from fusefield.specs.optimizer import parse_optimizer
from fusefield.tasks import capture_defaults
from fusefield.tasks.captures.reading import HELD_OUT, SCORED_VIEWS, Capture, read_capture
from fusefield.tasks.captures.transforms import MAX_SIDE, is_capture
from fusefield.tasks.data import KINDS, Data, Raster, slabs
from fusefield.tasks.defaults import bundled_sections, default_sections, set_finest_levels
from fusefield.tasks.domain import VALUE_SCALES, default_value_scale
from fusefield.tasks.readers import read_data
from fusefield.tasks.variants import Config, Variant

MODEL_SECTIONS = ("encoding", "network", "loss", "optimizer")
PHOTOGRAPH = DATA_DIR / "astronaut.png"
MAX_STEPS = 10**9
MAX_BATCH = 2**24
# Fixed rather than timed, so that a run can be repeated.
DEFAULT_STEPS = 1000
RASTER_STEPS_ON_A_CPU = 2000  # its batches are small; scattered samples would only overfit
DEFAULT_BATCH = {"cuda": 2**18, "cpu": 2**13}
CAPTURE_STEPS = {"cuda": 4000, "cpu": 2000}
# A CPU could neither learn the detail of large views, nor score them in minutes.
MAX_VIEW_SIDE = {"cuda": MAX_SIDE, "cpu": 200}
# A report waits for a GPU to finish its queue, so there they must be rare.
_DEFAULT_REPORTS = {"cuda": 25, "cpu": 100}
_MAX_STEPS_BETWEEN_REPORTS = 1000

Reader = Callable[..., Data | Capture]
"""Takes a path and a kind, and for a capture also the options of `read_capture`."""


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

    schedules: dict[str, Config] = field(default_factory=dict)
    """By the kind of data."""
    model_follows_data: bool = True
    """If not, it has the bundled configuration, and the modules' default for a grid's scale."""
    max_view_side: int | None = None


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
        return read_capture(path, **options) if kind == "capture" else read_data(path, kind)

    return read


def resolve(
    variant: Variant, read: Reader, device_type: str, choices: Choices
) -> tuple[Experiment, Data | Capture]:
    with naming(variant):
        given = variant.config().get("data", {})
        given = {"path": given} if isinstance(given, str) else given
        source = Section(given, "data")
        name = given["path"] if "path" in source else str(PHOTOGRAPH)
        if not isinstance(name, str) or not name:
            raise source.error("path", "be a file name")
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises on ~unknown)
        kind = source.choice("kind", None, KINDS) if "kind" in source else None
        data: Data | Capture
        if kind == "capture" or (kind is None and is_capture(path)):
            max_side = choices.max_view_side or MAX_VIEW_SIDE[device_type]
            data, reading = _read_capture(path, source, read, max_side)
        else:
            data, reading = _read_values(path, kind, source, read)
        source.warn_about_unknown_keys()

        follows_data = choices.model_follows_data
        if isinstance(data, Capture):
            config, names = (
                variant.config(capture_defaults.default_sections(data)),
                list(capture_defaults.SECTIONS),
            )
            config = {
                key: config[key] for key in config if key not in capture_defaults.IGNORED_SECTIONS
            }
        else:
            defaults = (default_sections if follows_data else bundled_sections)(data)
            config, names = variant.config(defaults), list(MODEL_SECTIONS)
        top = Section({key: config[key] for key in config if key != "data"}, "config")
        top.child("data")  # read above, but a misspelling of it should be told its name
        sections: Config = {name: config[name] if name in top else {} for name in names}
        schedule = config["schedule"] if "schedule" in top else {}
        seed = top.integer("seed", 1337, 0, 2**32 - 1)
        # A misspelt section would otherwise give way to the defaults unnoticed.
        top.warn_about_unknown_keys()
        if isinstance(data, Capture):
            capture_defaults.complete(sections, data)
            capture_defaults.parse_sections(sections)
        else:
            if follows_data:
                set_finest_levels(sections["encoding"], data)
            parse_sections(sections, data.n_inputs, data.n_outputs)
        experiment = Experiment(
            path=path,
            kind=data.kind,
            reading=reading,
            inputs=data.files if isinstance(data, Capture) else [path],
            sections=sections,
            schedule=_parse_schedule(
                schedule, data, device_type, choices.schedules.get(data.kind, {})
            ),
            seed=seed,
            model_follows_data=follows_data,
        )
        return experiment, data


def _read_values(
    path: Path, kind: str | None, source: Section, read: Reader
) -> tuple[Data, Config]:
    data = read(path, kind)
    assert not isinstance(data, Capture)
    values = source.choice("values", default_value_scale(data), VALUE_SCALES)
    held_out = shortest_decimal(source.real("held_out", 0.1, minimum=0, below=1))
    if not isinstance(data, Raster):
        return data, {"values": values, "held_out": held_out}
    if "held_out" in source and held_out:
        raise source.error("held_out", f"be left out, because {path} is not scattered samples")
    return data, {"values": values}


def _read_capture(
    path: Path, source: Section, read: Reader, max_side: int
) -> tuple[Capture, Config]:
    options = {
        "max_side": source.integer("max_side", max_side, 1, MAX_SIDE),
        "held_out": shortest_decimal(source.real("held_out", HELD_OUT, minimum=0, below=1)),
        "scored_views": source.integer("scored_views", SCORED_VIEWS, 1),
    }
    capture = read(path, "capture", **options)
    assert isinstance(capture, Capture)
    if capture.held_out is None:
        if "held_out" in source:
            raise source.error("held_out", f"be left out, because {path} names its test views")
        del options["held_out"]
    return capture, options


@contextmanager
def naming(variant: Variant) -> Iterator[None]:
    """Adds the file and the place in its sweep to a ConfigError."""
    try:
        yield
    except ConfigError as error:
        place = [str(each) for each in (variant.source, variant.name) if each]
        raise ConfigError(": ".join([*place, str(error)])) from error


def parse_sections(sections: Config, n_inputs: int, n_outputs: int) -> ModelSpec:
    """Checks a whole configuration without allocating its parameters."""
    encoding, network, loss, optimizer = (sections.get(name, {}) for name in MODEL_SECTIONS)
    spec = parse_network_model(n_inputs, n_outputs, encoding, network)
    parse_loss(loss).check_width(n_outputs)
    parse_optimizer(optimizer)
    return spec


def checksum(data: Data | Capture) -> int:
    if isinstance(data, Capture):
        return data.checksum
    total = zlib.crc32(str(data).encode())
    for array in data.arrays.values():
        for slab in slabs(array):
            total = zlib.crc32(slab.data, total)
    return total


def _parse_schedule(
    config: Any, data: Data | Capture, device_type: str, earlier: Config
) -> Schedule:
    section = Section(config, "schedule")
    is_slow = device_type == "cpu" and isinstance(data, Raster)
    usual_steps = RASTER_STEPS_ON_A_CPU if is_slow else DEFAULT_STEPS
    usual_steps = CAPTURE_STEPS[device_type] if isinstance(data, Capture) else usual_steps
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
