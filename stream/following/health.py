"""Whether a server keeps up with its store. It lies in shared memory, since the disk may be what has failed."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import RawArray

from onnstream.stream.store.errors import Unreachable

# Each party writes only its own slot. A worker's is FIRST_WORKER plus its number, and passes to its replacement.
SNAPSHOTS, STATUS, FIRST_WORKER = range(3)
_SLOTS, _CAUSE_BYTES = 1024, 1024


class FollowerHealth:
    """A process that is spawned with it shares it."""

    def __init__(self) -> None:
        self._behind_since = RawArray(ctypes.c_double, _SLOTS)  # by the monotonic clock, or 0
        self._is_failing = RawArray(ctypes.c_bool, _SLOTS)
        self._cause = RawArray(ctypes.c_char, _CAUSE_BYTES)

    @property
    def fault(self) -> str | None:
        """The latest failure on this machine, for as long as any party has not got past its own."""
        return self._cause.value.decode(errors="replace") if 1 in bytes(self._is_failing) else None

    @property
    def behind_seconds(self) -> float:
        """It also shows what raises nothing, such as a load that hangs or is killed for its memory."""
        since = min(filter(None, self._behind_since[:]), default=None)
        return time.monotonic() - since if since else 0.0

    def fall_behind(self, slot: int) -> None:
        """Says that there is a snapshot to take up, until an attempt has worked."""
        self._behind_since[slot % _SLOTS] = self._behind_since[slot % _SLOTS] or time.monotonic()

    def fail(self, slot: int, error: Exception) -> None:
        self._cause.value = (str(error) or repr(error)).encode(errors="replace")[: _CAUSE_BYTES - 1]
        self._is_failing[slot % _SLOTS] = True

    @contextmanager
    def attempt(self, slot: int) -> Iterator[None]:
        try:
            yield
        except Unreachable:  # no fault of this machine
            self._is_failing[slot % _SLOTS] = False
            raise
        except Exception as error:
            self.fail(slot, error)
            raise
        self._is_failing[slot % _SLOTS], self._behind_since[slot % _SLOTS] = False, 0.0
