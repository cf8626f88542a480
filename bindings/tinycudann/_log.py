"""tiny-cuda-nn's log. Fusefield's messages are Python warnings, which a callback can take over."""

import enum
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class LogSeverity(enum.Enum):
    Info = 0
    Debug = 1
    Warning = 2
    Error = 3
    Success = 4


_callback: Callable[[LogSeverity, str], object] | None = None


def set_log_callback(callback: Callable[[LogSeverity, str], object] | None) -> None:
    """`callback` gets the warnings about each configuration from now on. None ends that."""
    global _callback
    if not (callback is None or callable(callback)):
        raise TypeError(f"the log callback must be a function or None, not {callback!r}")
    _callback = callback


@contextmanager
def logging_warnings() -> Iterator[None]:
    if (callback := _callback) is None:
        yield
        return
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    finally:  # outside, because a callback may warn
        for each in caught:
            callback(LogSeverity.Warning, str(each.message))
