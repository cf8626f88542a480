"""The files that a translation unit includes. They go to NVRTC in memory, and into cache keys."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from fusefield.errors import KernelError
from fusefield.resources import INCLUDE_DIR, KERNEL_DIR

SEARCH_PATH = [INCLUDE_DIR, KERNEL_DIR]

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


def headers_of(source: str, search_path: Sequence[Path] = SEARCH_PATH) -> dict[str, str]:
    """Name and text of all that `source` includes, directly or not, whatever `#if` surrounds it."""
    headers: dict[str, str] = {}
    unread = _INCLUDE.findall(source)
    while unread:
        name = unread.pop()
        if name not in headers:
            headers[name] = _read(name, search_path)
            unread += _includes(headers[name])
    return headers


# Kernels share most of their headers, and going through them is much of a start from a full cache.
_includes = functools.lru_cache(maxsize=256)(_INCLUDE.findall)
_joined: Callable[[Path, str], Path] = functools.lru_cache(maxsize=256)(Path.joinpath)


def _read(name: str, search_path: Sequence[Path]) -> str:
    for directory in search_path:
        path = _joined(directory, name)
        if path.is_file():
            return path.read_bytes().decode()
    raise KernelError(f"cannot find {name} in {' or '.join(map(str, search_path))}")
