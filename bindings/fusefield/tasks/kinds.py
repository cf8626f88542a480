"""What differs between the kinds of data when a run's settings are filled in and checked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from fusefield.config.section import Section
from fusefield.optimizers.rule import shortest_decimal
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import ModelSpec, parse_network_model
from fusefield.specs.optimizer import parse_optimizer
from fusefield.tasks import capture_defaults
from fusefield.tasks.captures.reading import HELD_OUT, SCORED_VIEWS, Capture
from fusefield.tasks.captures.transforms import MAX_SIDE, is_capture
from fusefield.tasks.data import Data, Raster, Surface, Values
from fusefield.tasks.defaults import (
    bundled_sections,
    default_sections,
    set_finest_levels,
    set_surface_levels,
    surface_sections,
)
from fusefield.tasks.domain import VALUE_SCALES, default_value_scale
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers.formats import MESH_SUFFIXES, suffix_of
from fusefield.tasks.reading_options import parse_options
from fusefield.tasks.variants import Config

MODEL_SECTIONS = ("encoding", "network", "loss", "optimizer")
# Fixed rather than timed, so that a run can be repeated.
DEFAULT_STEPS = 1000
RASTER_STEPS_ON_A_CPU = 2000  # its batches are small; scattered samples would only overfit
CAPTURE_STEPS = {"cuda": 4000, "cpu": 2000}
# A CPU could neither learn the detail of large views, nor score them in minutes.
MAX_VIEW_SIDE = {"cuda": MAX_SIDE, "cpu": 200}
MESH_RESOLUTION = {"cuda": 512, "cpu": 256}
SURFACE_STEPS = 2000
_DISTANCE_SAMPLES = {"cuda": 2**21, "cpu": 2**20}
_MAX_DISTANCE_SAMPLES, _MAX_MESH_RESOLUTION = 2**28, 4096

Reader = Callable[..., Data | Capture]
"""Takes a path, a kind, and the options of that kind's reader."""
Held = TypeVar("Held")


@dataclass(frozen=True)
class Source:
    """A run's data section."""

    path: Path
    kind: str | None
    given: Config
    keys: Section
    chosen: Config
    """For the keys that are in `Kind.chosen_keys`, what serves if they are not given."""


@dataclass(frozen=True)
class Kind(ABC, Generic[Held]):
    steps: Mapping[str, int]
    """By the type of device."""
    sections: Sequence[str] = MODEL_SECTIONS
    ignored_sections: Sequence[str] = ()

    def chosen_keys(self, device_type: str) -> Config:
        """The data section's defaults that depend on the device, and that a run therefore keeps."""
        return {}

    @abstractmethod
    def read(self, source: Source, read: Reader) -> tuple[Held, Config]:
        """Also returns the keys of the data section, apart from the path and the kind."""

    @abstractmethod
    def files(self, data: Held, path: Path) -> Sequence[Path]: ...

    @abstractmethod
    def default_sections(self, data: Held, reading: Config, follows_data: bool) -> Config: ...

    @abstractmethod
    def complete(self, sections: Config, data: Held, reading: Config, follows_data: bool) -> None:
        """Fills in what the sections leave to the data, and checks them."""


class _Values(Kind[Values]):
    """Values at points, which one model fits."""

    def read(self, source: Source, read: Reader) -> tuple[Values, Config]:
        keys = source.keys
        data, given = _read_file(source, read)
        if isinstance(data, Surface):
            raise TaskError(
                f"{source.path} holds {data}; give --kind surface, or name it as a mesh"
            )
        values = keys.choice("values", default_value_scale(data), VALUE_SCALES)
        held_out = shortest_decimal(keys.real("held_out", 0.1, minimum=0, below=1))
        if not isinstance(data, Raster):
            return data, {**given, "values": values, "held_out": held_out}
        if "held_out" in keys and held_out:
            raise keys.error(
                "held_out", f"be left out, because {source.path} is not scattered samples"
            )
        return data, {**given, "values": values}

    def files(self, data: Values, path: Path) -> Sequence[Path]:
        return [path, *data.files] if isinstance(data, Raster) else [path]

    def default_sections(self, data: Values, reading: Config, follows_data: bool) -> Config:
        return (default_sections if follows_data else bundled_sections)(data)

    def complete(self, sections: Config, data: Values, reading: Config, follows_data: bool) -> None:
        if follows_data:
            set_finest_levels(sections["encoding"], data)
        parse_sections(sections, data.n_inputs, data.n_outputs)


class _Surfaces(Kind[Surface]):
    """Meshes and oriented points, whose signed distance is fitted."""

    def chosen_keys(self, device_type: str) -> Config:
        return {
            "resolution": MESH_RESOLUTION[device_type],
            "samples": _DISTANCE_SAMPLES[device_type],
        }

    def read(self, source: Source, read: Reader) -> tuple[Surface, Config]:
        keys, chosen = source.keys, source.chosen
        surface, given = _read_file(source, read)
        if not isinstance(surface, Surface):
            raise TaskError(f"{source.path} is named as a mesh, but holds {surface}; give --kind")
        return surface, given | {
            "resolution": keys.integer("resolution", chosen["resolution"], 8, _MAX_MESH_RESOLUTION),
            "samples": keys.integer("samples", chosen["samples"], 1, _MAX_DISTANCE_SAMPLES),
        }

    def files(self, data: Surface, path: Path) -> Sequence[Path]:
        return [path]

    def default_sections(self, data: Surface, reading: Config, follows_data: bool) -> Config:
        return surface_sections(reading["resolution"])

    def complete(
        self, sections: Config, data: Surface, reading: Config, follows_data: bool
    ) -> None:
        set_surface_levels(sections["encoding"], reading["resolution"])
        parse_sections(sections, data.n_inputs, data.n_outputs)


def _read_file(source: Source, read: Reader) -> tuple[Data, Config]:
    options, given = parse_options(source.keys, source.given)
    data = read(source.path, source.kind, **({"options": options} if given else {}))
    assert not isinstance(data, Capture)
    return data, given


class _Captures(Kind[Capture]):
    def chosen_keys(self, device_type: str) -> Config:
        return {"max_side": MAX_VIEW_SIDE[device_type]}

    def read(self, source: Source, read: Reader) -> tuple[Capture, Config]:
        keys = source.keys
        options = {
            "max_side": keys.integer("max_side", source.chosen["max_side"], 1, MAX_SIDE),
            "held_out": shortest_decimal(keys.real("held_out", HELD_OUT, minimum=0, below=1)),
            "scored_views": keys.integer("scored_views", SCORED_VIEWS, 1),
        }
        capture = read(source.path, "capture", **options)
        assert isinstance(capture, Capture)
        if capture.held_out is None:
            if "held_out" in keys:
                raise keys.error(
                    "held_out", f"be left out, because {source.path} names its test views"
                )
            del options["held_out"]
        return capture, options

    def files(self, data: Capture, path: Path) -> Sequence[Path]:
        return data.files

    def default_sections(self, data: Capture, reading: Config, follows_data: bool) -> Config:
        return capture_defaults.default_sections(data)

    def complete(
        self, sections: Config, data: Capture, reading: Config, follows_data: bool
    ) -> None:
        capture_defaults.complete(sections, data)
        capture_defaults.parse_sections(sections)


_RASTERS = _Values({"cuda": DEFAULT_STEPS, "cpu": RASTER_STEPS_ON_A_CPU})
KINDS: dict[str, Kind[Any]] = {
    "image": _RASTERS,
    "volume": _RASTERS,
    "video": _RASTERS,
    "series": _RASTERS,
    "samples": _Values({"cuda": DEFAULT_STEPS, "cpu": DEFAULT_STEPS}),
    "surface": _Surfaces({"cuda": SURFACE_STEPS, "cpu": SURFACE_STEPS}),
    "capture": _Captures(
        CAPTURE_STEPS, capture_defaults.SECTIONS, capture_defaults.IGNORED_SECTIONS
    ),
}


def kind_to_read(path: Path, given: str | None) -> str:
    """The kind whose `read` serves. Only the data itself tells an image from a volume."""
    if given or is_capture(path):
        return given or "capture"
    return "surface" if suffix_of(path) in MESH_SUFFIXES else "image"


def parse_sections(sections: Config, n_inputs: int, n_outputs: int) -> ModelSpec:
    """Checks a whole configuration without allocating its parameters."""
    encoding, network, loss, optimizer = (sections.get(name, {}) for name in MODEL_SECTIONS)
    spec = parse_network_model(n_inputs, n_outputs, encoding, network)
    parse_loss(loss).check_width(n_outputs)
    parse_optimizer(optimizer)
    return spec
