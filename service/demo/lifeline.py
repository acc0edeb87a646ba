"""Lets the demo clean up after itself however it is ended, SIGKILL included."""

import os
import signal
import sys
import threading
from contextlib import suppress


def continue_in_child(stopping: threading.Event) -> None:
    """Returns only in a forked child, whose `stopping` is set when the parent's is, or when the parent dies.

    The child has a session of its own, so that no signal from the terminal reaches what it starts. The parent only
    waits, and exits as the child did.
    """
    childs_end, parents_end = os.pipe()

    def hang_up_when_stopping() -> None:
        stopping.wait()
        os.close(parents_end)

    def stop_when_hung_up() -> None:
        os.read(childs_end, 1)
        stopping.set()

    if child := os.fork():
        threading.Thread(target=hang_up_when_stopping, daemon=True).start()
        sys.exit(_wait_and_sweep(child))
    os.setsid()
    os.close(parents_end)
    threading.Thread(target=stop_when_hung_up, daemon=True).start()


def _wait_and_sweep(child: int) -> int:
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # what the child left, if it was killed itself
    return status if status >= 0 else 1
