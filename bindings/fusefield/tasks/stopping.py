"""Signals as requests to stop between two steps, where a checkpoint is whole."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fusefield.base.system import STOPPING_SIGNALS

# Launchers such as torchrun and timeout pass on a Ctrl-C that the process gets by itself too.
_ECHO_SECONDS = 1


class StopRequest:
    signal_number = 0
    """Zero until a signal has come."""

    def __init__(self, announces: bool = False) -> None:
        self._announces = announces
        self._first_time = math.inf

    def receive(self, number: int, _frame: object) -> None:
        now = time.monotonic()
        if number == signal.SIGINT and now - self._first_time >= _ECHO_SECONDS:
            raise KeyboardInterrupt
        self._first_time = min(self._first_time, now)
        if self._announces and not self.signal_number:
            with suppress(OSError):  # the terminal may be gone
                os.write(2, b"\nfusefield: saving first; Ctrl-C now quits at once\n")
        self.signal_number = self.signal_number or number


@contextmanager
def catching_signals(announce: bool) -> Iterator[StopRequest]:
    """A signal that is ignored, as SIGHUP is under nohup, stays so."""
    request = StopRequest(announce)
    on_main_thread = threading.current_thread() is threading.main_thread()
    usual = {
        number: signal.signal(number, request.receive)
        for number in STOPPING_SIGNALS
        if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield request
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
