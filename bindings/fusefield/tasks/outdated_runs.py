"""The runs that a sweep was told to overwrite, but has not reached.

They stay until their turn comes. A list of them keeps a resumed sweep from taking them for its own.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fusefield.tasks import output_folder as files
from fusefield.tasks.writers import write_text


def outdated_in(sweep_folder: Path) -> set[str]:
    """The names of their folders. A run that has been replaced since is not among them."""
    with suppress(OSError, ValueError, AttributeError):
        listed = json.loads((sweep_folder / files.OUTDATED).read_bytes())
        return {name for name, stamp in listed.items() if stamp == _stamp(sweep_folder / name)}
    return set()


def mark_outdated(sweep_folder: Path, names: Iterable[str] = ()) -> None:
    """Adds `names` to the list, and drops the runs that have been replaced."""
    stamps = {name: _stamp(sweep_folder / name) for name in {*outdated_in(sweep_folder), *names}}
    if listed := {name: stamp for name, stamp in sorted(stamps.items()) if stamp}:
        write_text(sweep_folder / files.OUTDATED, json.dumps(listed))
    else:
        with files.explaining_errors(sweep_folder):
            (sweep_folder / files.OUTDATED).unlink(missing_ok=True)


def _stamp(folder: Path) -> int | None:
    return max((path.lstat().st_mtime_ns for path in files.results_in(folder)), default=None)
