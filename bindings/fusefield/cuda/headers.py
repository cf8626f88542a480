"""The files that a translation unit includes. They go to NVRTC in memory, and into cache keys."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from fusefield.errors import KernelError
from fusefield.resources import INCLUDE_DIR, KERNEL_DIR

SEARCH_PATH = [INCLUDE_DIR, KERNEL_DIR]

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


def headers_of(source: str, search_path: Sequence[Path] = SEARCH_PATH) -> dict[str, str]:
    """Name and text of all that `source` includes, directly or not, whatever `#if` surrounds it."""
    return headers_of_each([source], search_path)[0]


def headers_of_each(
    sources: Sequence[str], search_path: Sequence[Path] = SEARCH_PATH
) -> list[dict[str, str]]:
    """Kernels share most of their headers, and this reads each of those once."""

    @functools.cache
    def text_and_includes(name: str) -> tuple[str, list[str]]:
        text = _read(name, search_path)
        return text, _INCLUDE.findall(text)

    def collect(unread: list[str]) -> dict[str, str]:
        headers: dict[str, str] = {}
        while unread:
            name = unread.pop()
            if name not in headers:
                headers[name], includes = text_and_includes(name)
                unread += includes
        return headers

    return [collect(_INCLUDE.findall(source)) for source in sources]


def _read(name: str, search_path: Sequence[Path]) -> str:
    for directory in search_path:
        path = directory / name
        if path.is_file():
            return path.read_bytes().decode()
    raise KernelError(f"cannot find {name} in {' or '.join(map(str, search_path))}")
