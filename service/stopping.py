"""Turns SIGTERM and Ctrl-C into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """The event is set by SIGTERM or Ctrl-C. A second Ctrl-C does not wait for the clean stop."""
    stopping = threading.Event()

    def request_stop(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and stopping.is_set():
            raise KeyboardInterrupt
        # The interrupted thread may hold the event's lock, so setting it here could deadlock.
        threading.Thread(target=stopping.set).start()

    previous = {number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stopping
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
