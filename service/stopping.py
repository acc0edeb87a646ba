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


@contextmanager
def put_off_interrupt() -> Iterator[threading.Event]:
    """For work inside another's program. Ctrl-C sets the event, and reaches that program once the block has ended."""
    stopping, theirs = threading.Event(), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(theirs):
        yield stopping
        return

    def request_stop(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second would find the event's lock taken
        stopping.set()

    signal.signal(signal.SIGINT, request_stop)
    try:
        yield stopping
    finally:
        signal.signal(signal.SIGINT, theirs)
    if stopping.is_set():
        theirs(signal.SIGINT, None)
        raise KeyboardInterrupt  # the work is unfinished, even if their handler lets the program go on
