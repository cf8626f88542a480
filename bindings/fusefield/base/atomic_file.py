"""Replacing a file so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

from fusefield.base.system import locking, sync

_DRAFT, _LOCK, _WAS_LOCKED = "draft", "lock", "was-locked"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty draft beside `path`, and then syncs it and renames it to `path`.

    A link is followed, and an old file's permissions are kept. An OSError names `path`. Drafts
    of `path` that killed processes have left are removed.
    """
    target = Path(os.path.realpath(path))
    try:
        with _draft_of(target) as draft:
            mode = (target if target.exists() else draft).stat().st_mode
            if not stat.S_ISREG(mode):
                code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
                raise OSError(code, "It exists, and is not a regular file")
            yield draft
            sync(draft)
            # Some mounts have no permissions, and some cannot sync a folder.
            with contextlib.suppress(OSError):
                draft.chmod(stat.S_IMODE(mode))
            draft.replace(target)
        with contextlib.suppress(OSError):
            sync(target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """In a hidden folder, which also takes in the temporary files that safetensors adds."""
    prefix = f".fusefield-{zlib.crc32(os.fsencode(target.name)):08x}-"
    for earlier in target.parent.glob(f"{prefix}*.partial"):
        _remove_if_abandoned(earlier)
    folder = target.parent / f"{prefix}{os.urandom(8).hex()}.partial"
    folder.mkdir()
    try:
        (folder / _LOCK).touch()
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # without locks, nothing counts as abandoned
                held.enter_context(locking(folder / _LOCK))
                (folder / _WAS_LOCKED).touch()
            (folder / _DRAFT).touch()
            yield folder / _DRAFT
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    """A process loses its locks when it is killed."""
    with contextlib.suppress(OSError):
        if (folder / _WAS_LOCKED).exists():
            with locking(folder / _LOCK):
                pass
            shutil.rmtree(folder)
