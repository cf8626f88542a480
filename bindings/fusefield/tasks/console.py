"""Standard streams that may be closed or vanish without ending a task."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class _ForgivingStream:
    """Drops what a closed terminal, a broken pipe or a full disk does not take."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def ending_with_the_reader() -> Iterator[None]:
    """For a command whose only result is its text, of which `head` may want no more."""
    try:
        yield
        print(end="", flush=True)
    except BrokenPipeError:  # Python would try again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def outliving_the_console() -> Iterator[None]:
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # a result file would get this number, and the messages meant for it
            os.open(os.devnull, os.O_RDWR)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        streams = sys.stdout or nowhere, sys.stderr or nowhere
        stdout, stderr = map(_ForgivingStream, streams)
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                yield
        finally:
            for stream in streams:
                try:
                    stream.flush()
                except OSError:  # Python would try again as it exits, and change the status
                    os.dup2(nowhere.fileno(), stream.fileno())
