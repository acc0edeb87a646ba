"""The events that have been counted for the servers, and that the learner may not see yet."""

from typing import NamedTuple

import numpy as np

from onnstream.model.kernels.compiling import kernel
from onnstream.model.state import Arrays

_FIRST_ROOM = 1 << 12


class Showings(NamedTuple):
    times: np.ndarray  # float64
    amounts: np.ndarray  # float32, as `add_showing` takes them
    rows: np.ndarray  # int32 [showings, entries]; 0 where an entry has none


def bytes_per_showing(entries: int) -> int:
    return 12 + 4 * entries


class DelayLine:
    """A ring that grows as far as it is needed. Showing number n lies at n modulo its size."""

    def __init__(self, entries: int, capacity: int) -> None:
        self.capacity = capacity
        self.ring = Showings(np.empty(0), np.empty(0, np.float32), np.empty((0, entries), np.int32))
        self.first = self.end = 0
        self._checked = 0  # the times before this one are no strays
        self.make_room(1)

    def __len__(self) -> int:
        return self.end - self.first

    def pull_back_strays(self, believed: float, spared: int) -> None:
        """A time far ahead would hold up all behind it. The last few may yet prove right, and are spared."""
        start = max(self._checked, self.first)
        self._checked = max(start, self.end - spared)
        for own, _ in self._stretches(start, self._checked - start):
            np.minimum(self.ring.times[own], believed, out=self.ring.times[own])

    def keep_rows(self, in_use: np.ndarray) -> None:
        """A showing loses the rows that are 0 there, or it would be counted for whichever key gets them next."""
        for own, _ in self._stretches(self.first, len(self)):
            _keep_rows(self.ring.rows[own].reshape(-1), in_use)

    def state(self) -> Arrays:
        stretches = [own for own, _ in self._stretches(self.first, len(self))]
        columns = {name: np.concatenate([each[own] for own in stretches]) for name, each in self.ring._asdict().items()}
        return columns | {"checked": np.array([max(self._checked - self.first, 0)])}

    def restore(self, showings: Showings, checked: int) -> None:
        self.first = self.end = 0
        self.make_room(count := len(showings.times))
        for column, stored in zip(self.ring, showings, strict=True):
            column[:count] = stored
        self.end, self._checked = count, checked

    def _stretches(self, start: int, count: int) -> list[tuple[slice, slice]]:
        """So many places from a showing's on: in the ring, and counted from 0."""
        at, size = start % len(self.ring.times), len(self.ring.times)
        if at + count <= size:
            return [(slice(at, at + count), slice(0, count))]
        return [(slice(at, size), slice(0, size - at)), (slice(0, at + count - size), slice(size - at, count))]

    def make_room(self, added: int) -> None:
        if (wanted := len(self) + added) <= len(self.ring.times):
            return
        size = max(wanted, min(max(2 * wanted, _FIRST_ROOM), self.capacity))
        grown = Showings(*(np.zeros((size, *column.shape[1:]), column.dtype) for column in self.ring))
        for own, theirs in self._stretches(self.first, len(self)) if len(self) else ():
            for column, kept in zip(grown, self.ring, strict=True):
                column[theirs] = kept[own]
        self.ring, self.first, self.end, self._checked = grown, 0, len(self), self._checked - self.first


@kernel
def _keep_rows(rows: np.ndarray, in_use: np.ndarray) -> None:
    for at in range(len(rows)):
        rows[at] *= in_use[rows[at]] != 0
