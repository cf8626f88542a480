"""Replacing a file so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty draft beside `path`, and then syncs it and renames it to `path`.

    A link is followed, and an old file's permissions are kept. An OSError names `path`.
    """
    target = Path(os.path.realpath(path))
    draft = target.parent / f".fusefield-{os.urandom(8).hex()}.partial"
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        if not stat.S_ISREG(mode):
            code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
            raise OSError(code, "It exists, and is not a regular file")
        yield draft
        _sync(draft)
        # Some mounts have no permissions, and some cannot sync a folder.
        with contextlib.suppress(OSError):
            draft.chmod(stat.S_IMODE(mode))
        draft.replace(target)
        with contextlib.suppress(OSError):
            _sync(target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
