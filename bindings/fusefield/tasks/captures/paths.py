"""Finds the files that a transforms file names, whichever system wrote it."""

import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fusefield.tasks.readers.formats import folded_name

_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".exr", ".tif", ".tiff", ".webp", ".bmp", ".hdr")


def find_files(folder: Path, names: Sequence[str]) -> list[Path | None]:
    """Names from another machine or working directory lose as many leading folders as they must.

    All lose the same number, or the picture of a missing frame could be another folder's.
    """
    listing = functools.cache(_listing)

    def find(parts: Sequence[str]) -> Path | None:
        place = folder
        for part in parts[:-1]:
            place = _in(listing(place), place, part)
        paths = (_in(listing(place), place, parts[-1] + suffix) for suffix in _SUFFIXES)
        return next(filter(os.path.isfile, paths), None)

    split = [PurePosixPath(name.replace("\\", "/")).parts for name in names]
    for n_dropped in range(max(map(len, split), default=0)):
        found = [find(parts[n_dropped:]) if len(parts) > n_dropped else None for parts in split]
        if any(found):
            return found
    return [None] * len(names)


def _listing(folder: Path) -> dict[str, list[str]]:
    by_spelling: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for path in folder.iterdir():
            by_spelling.setdefault(folded_name(path.name), []).append(path.name)
    return by_spelling


def _in(listing: dict[str, list[str]], folder: Path, name: str) -> Path:
    """Under the spelling that the folder has, if there is just one."""
    alike = listing.get(folded_name(name), [])
    return folder / (alike[0] if len(alike) == 1 else name)
