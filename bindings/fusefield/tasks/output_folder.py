"""The folder that receives a task's results."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from fusefield.tasks.errors import TaskError


def prepare_folder(folder: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    """Create `folder`, and find out before any long work whether `names` can be written to it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise TaskError(f"cannot write to {folder}: {cause}") from error
    input_files = {path.resolve() for path in inputs}
    for name in names:
        if (folder / name).is_dir():
            raise TaskError(f"cannot write {folder / name}: it is a folder")
        if folder.resolve() / name in input_files:
            raise TaskError(f"the input {folder / name} would be overwritten; use another folder")


def publish(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write all files, then rename them, so that a full disk leaves earlier results whole."""
    drafts = {name: folder / f".{name}.{os.getpid()}.partial" for name in files}
    try:
        for name, draft in drafts.items():
            draft.write_bytes(files[name])
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        raise TaskError(f"cannot write to {folder}: {error.strerror}") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
