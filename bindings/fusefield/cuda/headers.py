"""The files that a translation unit includes. They go to NVRTC in memory, and into cache keys."""

import re
from collections.abc import Sequence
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
            unread += _INCLUDE.findall(headers[name])
    return headers


def _read(name: str, search_path: Sequence[Path]) -> str:
    for directory in search_path:
        if (directory / name).is_file():
            return (directory / name).read_text(encoding="utf-8")
    raise KernelError(f"cannot find {name} in {' or '.join(map(str, search_path))}")
