"""The folder that receives a run's results, and what happens to results that are there."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from fusefield.base.system import locking
from fusefield.tasks.errors import TaskError
from fusefield.tasks.messages import tell

RESOLVED = "resolved.json"
VERSIONS = "versions.json"
HISTORY = "metrics.jsonl"
METRICS = "metrics.json"
EXPORTS = "exports.json"
CHECKPOINT = "checkpoint.safetensors"
LOSS_CURVE = "loss.png"
COMPARISON = "comparison.png"
SWEEP_TABLE = "sweep.csv"
SWEEP_PLOT = "sweep.png"
OUTDATED = ".outdated-runs.json"
PREVIOUS = "previous-fit"
RESULT_NAMES = (
    *(CHECKPOINT, METRICS, RESOLVED, VERSIONS, HISTORY, LOSS_CURVE, COMPARISON),
    *(f"reconstruction{suffix}" for suffix in (".png", ".tif", ".exr", ".npy", ".nii.gz", ".mp4")),
    *("reconstruction.ply", "predictions.npz", EXPORTS, SWEEP_TABLE, SWEEP_PLOT),
)

IfExists = Literal["refuse", "resume", "overwrite", "set aside"]


class Inputs:
    """The files that a command reads, whatever names or links lead to them."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._identities = set(map(self._identity, paths)) - {None}

    def __contains__(self, path: Path) -> bool:
        return self._identity(path) in self._identities

    @staticmethod
    def _identity(path: Path) -> tuple[int, int] | None:
        with suppress(OSError):
            status = path.stat()
            return status.st_dev, status.st_ino
        return None


def results_in(folder: Path) -> list[Path]:
    return [folder / name for name in RESULT_NAMES if os.path.lexists(folder / name)]


def check_folder(
    folder: Path, if_exists: IfExists, inputs: Inputs, keeps_resolved: bool = False
) -> None:
    """Finds out before any long work whether a run may write to `folder`. Changes nothing."""
    results = results_in(folder)
    for path in results:
        if path.is_dir():
            raise TaskError(f"cannot write {path}: it is a folder")
        if path in inputs and not (keeps_resolved and path.name == RESOLVED):
            raise TaskError(f"the input {path} would be overwritten; use another folder")
    if results and if_exists == "refuse":
        raise TaskError(
            f"{folder} already holds {results[0].name}; carry on with --resume,"
            " replace that run with --overwrite, or choose another --out"
        )


@contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Creates `folder`, and keeps other runs out of it."""
    with explaining_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    with ExitStack() as held:
        try:
            held.enter_context(locking(folder))
        except BlockingIOError:
            raise TaskError(f"another run is writing to {folder} now") from None
        except OSError:  # a file system without locks
            pass
        yield


def clear(folder: Path) -> None:
    """Removes a run's files, and no others."""
    with explaining_errors(folder):
        for path in results_in(folder):
            path.unlink()


def set_aside(folder: Path, keeps_resolved: bool) -> None:
    """Moves a run's files to a new subfolder."""
    results = [p for p in results_in(folder) if not (keeps_resolved and p.name == RESOLVED)]
    if not results:
        return
    names = itertools.chain([PREVIOUS], (f"{PREVIOUS}-{i}" for i in itertools.count(2)))
    previous = next(folder / name for name in names if not os.path.lexists(folder / name))
    with explaining_errors(previous):
        previous.mkdir()
        for path in results:
            path.rename(previous / path.name)
    tell(f"moved the earlier results in {folder} to {previous}")


@contextmanager
def explaining_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise TaskError(f"cannot write to {folder}: {cause}") from error
