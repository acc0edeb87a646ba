"""Places in a run, as its events, as the guard counts them and as event times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnstream.service.training.chronicle import RunMilestone
from onnstream.stream.status import spell_time

_MOST_OUT_OF_ORDER = 0.2  # of the milestones may lie well before an earlier one
_LITTLE = 0.02  # of the run's length in time


class EventSpan(NamedTuple):
    """In the run's events."""

    start: int
    end: int


class Places:
    def __init__(self, milestones: Sequence[RunMilestone]) -> None:
        self._events, self._read, times = np.array(milestones, float).T
        self.events = milestones[-1].events
        self._timed, times = self._events[~np.isnan(times)], times[~np.isnan(times)]
        self._times = np.maximum.accumulate(times)
        self.seconds = float(self._times[-1] - times[0]) if len(times) else 0.0
        # Only then does a place have one time.
        self.is_in_order = self.seconds > 0 and bool(
            np.mean(self._times - times > _LITTLE * self.seconds) <= _MOST_OUT_OF_ORDER
        )

    def of_read(self, read: int) -> int:
        reads, firsts = np.unique(self._read, return_index=True)  # the guard reads nothing of a holdout
        return round(np.interp(read, reads, self._events[firsts]))

    def of_time(self, time: float) -> int:
        return round(np.interp(time, self._times, self._timed))

    def time_at(self, events: float) -> float | None:
        return float(np.interp(events, self._timed, self._times)) if self.is_in_order else None

    def closed_by(self, seconds: float) -> int:
        """The events that the last one follows by at least so long."""
        return self.of_time(self._times[-1] - seconds) if self.seconds > seconds else 0

    def spell(self, events: int, time: float | None = None) -> str:
        time = time or self.time_at(events)
        return f"event {events:,}" + ("" if time is None else f" ({spell_time(time)})")

    def spell_span(self, span: EventSpan, since: float | None, until: float | None) -> str:
        """With the times of its ends, where the guard has given them."""
        start = f"about {self.spell(span.start, since)}" if span.start else "the start"
        return f"From {start} to {self.spell(span.end, until) if span.end < self.events else 'the end'}."
