"""What differs between operating systems."""

import contextlib
import ctypes
from collections.abc import Iterator


@contextlib.contextmanager
def keeping_thread_locale() -> Iterator[None]:
    """NVRTC before 12.6 leaves its thread in the C locale, where `open` reads only ASCII."""
    uselocale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = uselocale(None)
    try:
        yield
    finally:
        uselocale(before)
