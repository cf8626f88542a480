"""What a run keeps in its checkpoint, beside the Trainer's own state."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fusefield import Trainer
from fusefield.tasks import output_folder
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.captures.reading import Capture
from fusefield.tasks.data import Data, Marks, Raster
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError
from fusefield.tasks.experiment import Choices, Experiment, checksum
from fusefield.tasks.kinds import Reader
from fusefield.tasks.readers.arrays import AmbiguousShapeError
from fusefield.tasks.training import Progress
from fusefield.tasks.variants import Config
from fusefield.training.checkpoint import Header, read_header, read_metadata

_KEY = "fusefield.run"
_FORMAT = 1
# These change nothing that a run computes. The data is compared by its checksum instead.
_FREE_KEYS = ("data.path", "schedule.report_every", "schedule.checkpoint_seconds")


@dataclass(frozen=True)
class SavedRun:
    experiment: Config
    domain: Domain | Orbit
    checksum: int
    progress: Progress
    model_follows_data: bool = False

    @property
    def choices(self) -> Choices:
        return Choices.of(self.experiment, self.model_follows_data)

    def to_metadata(self) -> dict[str, Any]:
        stored = {
            "format": _FORMAT,
            "experiment": self.experiment,
            "domain": self.domain.to_json(),
            "checksum": self.checksum,
            "progress": asdict(self.progress),
            "model_follows_data": self.model_follows_data,
        }
        return {_KEY: stored}

    @staticmethod
    def from_metadata(metadata: dict[str, Any], path: Path) -> SavedRun | None:
        """None for a checkpoint that a program saved by itself."""
        if _KEY not in metadata:
            return None
        stored = metadata[_KEY]
        try:
            if stored["format"] != _FORMAT:
                raise TaskError(f"{path} is from a newer Fusefield; upgrade to read it")
            kind = Orbit if stored["domain"]["kind"] == Orbit.kind else Domain
            domain, progress = kind.from_json(stored["domain"]), Progress(**stored["progress"])
            follows = stored.get("model_follows_data", False)
            return SavedRun(stored["experiment"], domain, stored["checksum"], progress, follows)
        except (KeyError, TypeError, ValueError) as error:
            raise TaskError(f"{path} has a damaged description of its run: {error!r}") from error

    @staticmethod
    def find(path: Path) -> SavedRun | None:
        with reading(path):
            return SavedRun.from_metadata(read_metadata(path), path)

    @staticmethod
    def read(path: Path) -> SavedRun:
        saved = SavedRun.find(path)
        if saved is None:
            raise TaskError(f"{path} was not written by fusefield fit or run, and cannot resume")
        return saved

    def reader(self, read: Reader) -> Reader:
        """Reads the data as it was read when this run began."""

        domain = self.domain
        if isinstance(domain, Orbit):
            return read

        def read_as_before(path: Path, kind: str | None, **options: Any) -> Data | Capture:
            try:
                data = read(path, kind, **options)
            except AmbiguousShapeError:
                data = read(path, domain.kind, **options)
            if kind is None and (domain.kind, data.kind) == ("image", "video"):
                data = read(path, "image", **options)  # of an animation, the first frame
            if not isinstance(data, Raster) or domain.holes:
                return data
            if not data.holes and data.suffix == domain.suffix:
                return data
            # The weights belong to the range that the run began with, and so to the same values.
            header = data.header if data.suffix == domain.suffix else {}
            before = replace(
                data, suffix=domain.suffix, header=header, marks=Marks(), geometry=domain.geometry
            )
            if checksum(before) != self.checksum:
                return data
            if data.holes:
                warnings.warn(
                    f"this run began by fitting the holes in {path} as data, and carries on so;"
                    " a new run leaves them out",
                    stacklevel=1,
                )
            return before

        return read_as_before

    def first_change(self, experiment: Experiment, checksum: int) -> str | None:
        """How `experiment` would compute something else than this run."""
        if checksum != self.checksum:
            return f"{experiment.path} does not hold the data that it began with"
        before, now = dict(_leaves(self.experiment)), dict(_leaves(experiment.to_json()))
        for key in before | now:
            if key not in _FREE_KEYS and before.get(key) != now.get(key):
                was, is_now = (
                    repr(each[key]) if key in each else "absent" for each in (before, now)
                )
                return f"{key} was {was}, and is now {is_now}"
        return None


def checkpoint_at(path: Path) -> Path:
    """A run's folder stands for its checkpoint."""
    with reading(path):
        if not path.is_dir():
            return path
        checkpoint = path / output_folder.CHECKPOINT
        if not checkpoint.exists() and (runs := sorted(path.glob(f"*/{checkpoint.name}"))):
            raise TaskError(f"{path} is not one run's folder; choose one, such as {runs[0].parent}")
        return checkpoint


def header_of(path: Path) -> Header:
    with reading(path):
        return read_header(path)


def load_trainer(path: Path, device: torch.device, process_group: Any = None) -> Trainer:
    with reading(path):
        return Trainer.load(path, device, process_group)


def restore_trainer(trainer: Trainer, path: Path) -> None:
    with reading(path):
        trainer.restore(path)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror or error}") from error


def _leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
