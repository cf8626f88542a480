"""One run's settings: checked, and with every default filled in."""

from __future__ import annotations

import functools
import math
import os
import zlib
from collections.abc import Callable, Iterator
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
# A report waits for a GPU to finish its queue, so there they must be rare.
_DEFAULT_REPORTS = {"cuda": 25, "cpu": 100}
_MAX_STEPS_BETWEEN_REPORTS = 1000

Reader = Callable[[Path, str | None], Data]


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


@dataclass(frozen=True)
class Experiment:
    path: Path
    kind: str
    values: str
    held_out: float
    sections: Config
    schedule: Schedule
    seed: int
    spec: ModelSpec
    model_follows_data: bool

    def to_json(self) -> Config:
        """An experiment file that repeats this run."""
        data = {"path": str(self.path.resolve()), "kind": self.kind, "values": self.values}
        share = {"held_out": self.held_out} if self.kind == "samples" else {}
        schedule = asdict(self.schedule)
        return {"data": data | share, **self.sections, "schedule": schedule, "seed": self.seed}


def caching_reader() -> Reader:
    """Keeps the last file, which is usually the only one of a sweep."""
    return functools.lru_cache(maxsize=1)(read_data)


def resolve(
    variant: Variant, read: Reader, device_type: str, choices: Choices
) -> tuple[Experiment, Data]:
    with naming(variant):
        given = variant.config().get("data", {})
        given = {"path": given} if isinstance(given, str) else given
        source = Section(given, "data")
        name = given["path"] if "path" in source else str(PHOTOGRAPH)
        if not isinstance(name, str) or not name:
            raise source.error("path", "be a file name")
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises on ~unknown)
        data = read(path, source.choice("kind", None, KINDS) if "kind" in source else None)
        values = source.choice("values", default_value_scale(data), VALUE_SCALES)
        held_out = shortest_decimal(source.real("held_out", 0.1, minimum=0, below=1))
        if "held_out" in source and held_out and isinstance(data, Raster):
            raise source.error("held_out", f"be left out, because {path} is not scattered samples")
        source.warn_about_unknown_keys()

        follows_data = choices.model_follows_data
        config = variant.config((default_sections if follows_data else bundled_sections)(data))
        top = Section({key: config[key] for key in config if key != "data"}, "config")
        top.child("data")  # read above, but a misspelling of it should be told its name
        sections: Config = {name: config[name] if name in top else {} for name in MODEL_SECTIONS}
        schedule = config["schedule"] if "schedule" in top else {}
        seed = top.integer("seed", 1337, 0, 2**32 - 1)
        # A misspelt section would otherwise give way to the defaults unnoticed.
        top.warn_about_unknown_keys()
        if follows_data:
            set_finest_levels(sections["encoding"], data)
        experiment = Experiment(
            path=path,
            kind=data.kind,
            values=values,
            held_out=held_out,
            sections=sections,
            schedule=_parse_schedule(
                schedule, data, device_type, choices.schedules.get(data.kind, {})
            ),
            seed=seed,
            spec=parse_sections(sections, data.n_inputs, data.n_outputs),
            model_follows_data=follows_data,
        )
        return experiment, data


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


def checksum(data: Data) -> int:
    total = zlib.crc32(str(data).encode())
    for array in data.arrays.values():
        for slab in slabs(array):
            total = zlib.crc32(slab.data, total)
    return total


def _parse_schedule(config: Any, data: Data, device_type: str, earlier: Config) -> Schedule:
    section = Section(config, "schedule")
    is_slow = device_type == "cpu" and isinstance(data, Raster)
    usual_steps = RASTER_STEPS_ON_A_CPU if is_slow else DEFAULT_STEPS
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
