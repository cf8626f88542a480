"""Ctrl-C and SIGTERM as requests to stop between two steps, where a checkpoint is whole."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class StopRequest:
    signal_number = 0
    """Zero until a signal has come."""

    def __init__(self, announces: bool = False) -> None:
        self._announces = announces

    def receive(self, number: int, _frame: object) -> None:
        if self.signal_number and number == signal.SIGINT:
            raise KeyboardInterrupt
        if self._announces and not self.signal_number:
            with suppress(OSError):  # the terminal may be gone
                os.write(2, b"\nfusefield: saving first; Ctrl-C now quits at once\n")
        self.signal_number = self.signal_number or number


@contextmanager
def catching_signals(announce: bool) -> Iterator[StopRequest]:
    request = StopRequest(announce)
    on_main_thread = threading.current_thread() is threading.main_thread()
    usual = {
        number: signal.signal(number, request.receive)
        for number in (signal.SIGINT, signal.SIGTERM)
        if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield request
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
