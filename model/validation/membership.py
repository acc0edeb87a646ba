"""Which values of a monitored field are counted: all while there is room, and then the commonest.

A place changes hands only for a value that is surely commoner, since each change costs Prometheus a new series.
"""

import zlib
from collections import Counter
from collections.abc import Callable
from itertools import repeat

import numpy as np

from onnstream.model.state import State

PERIOD_EVENTS = 8192  # from one review to the next
NO_TAG = 0
_LONGEST_VALUE = 200  # values become metric labels
_FADING_PERIODS = 16
_FEWEST_SIGHTINGS = 4  # in one period. A rarer value's text is not even kept


class Membership:
    """Members have the first rows, and all other values share the row `most`."""

    def __init__(self, field: str, most: int) -> None:
        self.most = most
        self.rows: dict[str, int] = {}
        self.tags = np.zeros(most + 1, np.uint32)  # by row: a short hash, which outlasts a change of rows
        self.events_to_review = PERIOD_EVENTS
        self._seed = zlib.crc32(field.encode())
        self._usual = np.full(most, np.nan)  # each member's events in a period
        self._events = np.zeros(most + 1, np.int64)  # in this period, as are the others' sightings by tag
        self._sightings: Counter[int] = Counter()
        self._challengers: dict[int, str] = {}

    def rows_of(self, values: list[str]) -> np.ndarray:
        """Counts these events, which must not reach past the next review."""
        rows = self._look_up(values)
        if len(others := np.flatnonzero(rows == self.most)):
            members, strangers = len(self.rows), [values[at] for at in others.tolist()]
            for value, count in Counter(strangers).items():
                self._meet(value, count)
            if len(self.rows) > members:
                rows[others] = self._look_up(strangers)
        self._events += np.bincount(rows, minlength=self.most + 1)
        self.events_to_review -= len(values)
        return rows

    def review(self) -> list[int]:
        """Ends the period, and gives the rows that have changed hands."""
        usual, events = self._usual[: len(self.rows)], self._events[: len(self.rows)]
        usual[:] = np.where(np.isnan(usual), events, usual + (events - usual) / _FADING_PERIODS)
        changed = self._seat_challengers(usual) if self._challengers else []
        self._events.fill(0)
        self.events_to_review, self._sightings, self._challengers = PERIOD_EVENTS, Counter(), {}
        return changed

    def values(self) -> list[str]:
        """By row."""
        return sorted(self.rows, key=self.rows.__getitem__)

    def forget(self, is_gone: Callable[[str], bool]) -> list[int]:
        """Gives the old rows of those that stay, in their new order."""
        values = self.values()
        kept = [row for row, value in enumerate(values) if not is_gone(value)]
        self._start_with([values[row] for row in kept], self._usual[kept], self._events[kept])
        return kept

    def state(self) -> State:
        members = len(self.rows)
        own = {
            "values": self.values(),
            "challengers": sorted(self._challengers.values()),
            "events_to_review": self.events_to_review,
        }
        sightings = np.array(sorted(self._sightings.items()), np.uint32).reshape(-1, 2)
        arrays = {"usual": self._usual[:members].copy(), "events": self._events[:members].copy()}
        return State(own, arrays | {"sightings": sightings})

    def restore(self, state: State) -> list[int]:
        """Gives the saved rows of those that stay, which are the commonest if there is less room now."""
        usual, events, values = state.arrays["usual"], state.arrays["events"], state.values["values"]
        commonest_first = np.argsort(-np.where(np.isnan(usual), events, usual), kind="stable")
        kept: list[int] = sorted(commonest_first[: self.most].tolist())
        self._start_with([values[row] for row in kept], usual[kept], events[kept])
        self.events_to_review = state.values["events_to_review"]
        if len(values) == self.most:  # otherwise they were rivals for other places
            self._sightings = Counter(dict(state.arrays["sightings"].tolist()))
            self._challengers = {self._tag_of(value): value for value in state.values["challengers"]}
        return kept

    def _seat_challengers(self, usual: np.ndarray) -> list[int]:
        ranked = sorted(((self._sightings[tag], value) for tag, value in self._challengers.items()), reverse=True)
        values, changed = self.values(), []
        for (count, value), row in zip(ranked, np.argsort(usual, kind="stable").tolist(), strict=False):
            if count < 2 * usual[row] + 4 * np.sqrt(2 * usual[row]) + _FEWEST_SIGHTINGS - 0.5:
                break
            del self.rows[values[row]]
            self._seat(value, row)
            usual[row] = count
            changed.append(row)
        return changed

    def _start_with(self, values: list[str], usual: np.ndarray, events: np.ndarray) -> None:
        self.rows, self._sightings, self._challengers = {}, Counter(), {}
        self.tags[:], self._usual[:], self._events[:] = NO_TAG, np.nan, 0
        self._usual[: len(values)], self._events[: len(values)] = usual, events
        for row, value in enumerate(values):
            self._seat(value, row)

    def _look_up(self, values: list[str]) -> np.ndarray:
        return np.fromiter(map(self.rows.get, values, repeat(self.most)), np.int64, len(values))

    def _meet(self, value: str, count: int) -> None:
        if len(value) > _LONGEST_VALUE:
            return
        if len(self.rows) < self.most:
            self._seat(value, len(self.rows))
            return
        tag = self._tag_of(value)
        self._sightings[tag] = count = self._sightings.get(tag, 0) + count
        if count >= _FEWEST_SIGHTINGS:
            self._challengers.setdefault(tag, value)

    def _seat(self, value: str, row: int) -> None:
        self.rows[value], self.tags[row] = row, self._tag_of(value)

    def _tag_of(self, value: str) -> int:
        return zlib.crc32(value.encode(errors="replace"), self._seed) or NO_TAG + 1
