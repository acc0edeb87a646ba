"""Sums along a stream in bounded memory, and the interval that follows from how they vary."""

import math
from typing import NamedTuple

import numpy as np

MOST_STRETCHES = 128


class Interval(NamedTuple):
    low: float
    high: float


class StretchSums:
    """They have one length, which doubles as the stream grows. Equal streams are cut alike."""

    def __init__(self, amounts: int) -> None:
        self.events, self._length = 0, 1
        self._sums = np.zeros((amounts, MOST_STRETCHES))

    def add(self, events: int, amounts: np.ndarray, places: np.ndarray | None = None) -> None:
        """Of the next so many events. `amounts` has a column for each, or for those at the rising `places`."""
        while self.events + events > self._length * MOST_STRETCHES:
            halved = self._sums[:, ::2] + self._sums[:, 1::2]
            self._sums, self._length = np.hstack([halved, np.zeros_like(halved)]), 2 * self._length
        stretches = (self.events + (np.arange(events) if places is None else places)) // self._length
        if len(starts := np.flatnonzero(np.diff(stretches, prepend=-1))):
            self._sums[:, stretches[starts]] += np.add.reduceat(amounts, starts, axis=1, dtype=np.float64)
        self.events += events

    def merged(self, most: int = MOST_STRETCHES, until: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Into at most so many: the events by the end of each, and their sums as [amounts, stretches].

        None of them reaches past the event `until`.
        """
        events = self.events if until is None else until // self._length * self._length
        used = max(1, math.ceil(events / self._length))
        starts = np.unique(np.linspace(0, used, most, endpoint=False).astype(int))
        sums = np.add.reduceat(self._sums[:, :used], starts, axis=1) * (events > 0)
        return np.append(starts[1:] * self._length, events), sums


def interval_of_ratio(above: np.ndarray, below: np.ndarray) -> Interval | None:
    """At 95 %, for the ratio of their sums. None for too few stretches.

    It goes by whole stretches, because neighbouring events are alike and single ones would overstate the evidence.
    """
    freedom = int(np.count_nonzero(below)) - 1
    if freedom < 10:
        return None
    ratio = above.sum() / below.sum()
    error = math.sqrt(np.square(above - ratio * below).sum() * (freedom + 1) / freedom) / below.sum()
    student_t = 1.96 + 2.4 / freedom + 3 / freedom**2  # within 0.001 from 10 degrees of freedom up
    return Interval(float(ratio - student_t * error), float(ratio + student_t * error))
