"""Lets the demo clean up after itself however it is ended, SIGKILL included."""

import os
import signal
import sys
import threading
from contextlib import suppress


def continue_in_child() -> threading.Event:
    """Returns only in a forked child, with an event that is set once the parent is told to stop, or dies.

    The child has a session of its own, so that no signal from the terminal reaches what it starts. The parent only
    waits, and exits as the child did.
    """
    childs_end, parents_end = os.pipe()
    if child := os.fork():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os.write(parents_end, b"."))
        sys.exit(_wait_and_sweep(child))

    os.setsid()
    os.close(parents_end)
    stopping = threading.Event()

    def watch_parent() -> None:
        os.read(childs_end, 1)
        stopping.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    return stopping


def _wait_and_sweep(child: int) -> int:
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # what the child left, if it was killed itself
    return status if status >= 0 else 1
