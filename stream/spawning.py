"""Keeps worker processes from importing a user's files.

multiprocessing starts each as `python -c`, which would take a `signal.py` in the current folder for Python's own.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE, _OURS = "PYTHONSAFEPATH", "onnstream"  # any text turns it on, and this one tells ours from a user's


@contextmanager
def spawning() -> Iterator[None]:
    """Around the start of workers, and of their queues, which start multiprocessing's tracker."""
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE) or _OURS
    try:
        yield
    finally:
        restore_environment()


def restore_environment() -> None:
    """Also for a worker that may run a user's script, such as AWS's `credential_process`, which needs its folder."""
    if os.environ.get(_VARIABLE) == _OURS:
        del os.environ[_VARIABLE]
