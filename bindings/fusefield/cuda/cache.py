"""Compiled kernels on disk, shared by processes without locks.

An entry is a checksum and then the contents. It appears by rename, so a reader never sees part of
one, and the checksum catches what a crash or a full disk leaves behind.
"""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_chosen_by_program: list[Path | None] = []


def set_directory(path: Path | None) -> None:
    """Overrides the environment. With None, nothing is kept."""
    _chosen_by_program[:] = [path]


def directory() -> Path | None:
    """Where entries are kept, or None for a user who has no home."""
    if _chosen_by_program:
        return _chosen_by_program[0]
    if chosen := os.environ.get("FUSEFIELD_CACHE_DIR"):
        return Path(chosen)
    xdg = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (xdg if xdg.is_absolute() else Path.home() / ".cache") / "fusefield"
    except RuntimeError:
        return None


def key_of(inputs: object) -> str:
    """A file name that stands for `inputs`, which may be anything that JSON can hold."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def find(key: str) -> bytes | None:
    """The entry `key`, unless it is missing or damaged."""
    root = directory()
    if root is None:
        return None
    try:
        entry = (root / key).read_bytes()
    except OSError:
        return None
    checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return contents if checksum == hashlib.sha256(contents).digest() else None


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry `key`. One that is not found is built, and stored if that is possible."""
    contents = find(key)
    if contents is None:
        contents = build()
        if root := directory():
            with contextlib.suppress(OSError):
                _write(root / key, contents)
    return contents


def _write(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(hashlib.sha256(contents).digest() + contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
