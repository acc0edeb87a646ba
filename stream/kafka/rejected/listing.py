"""The list of rejected events that each checkpoint holds: places and causes, and never a value."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from onnstream.model.state import State
from onnstream.stream.kafka.rejected.ranges import as_table, coarsened, from_table, joined, no_ranges, oldest_first
from onnstream.stream.source import Cause

MOST_RANGES = 1 << 14  # of 72 bytes each
_KEY, _PASSED, _AHEAD = "rejected_list", "rejected_passed", "rejected_ahead"


class Origin(NamedTuple):
    topic: str
    topic_id: str | None  # tells a recreated topic from the one that held the messages
    partition: int


class ListedRange(NamedTuple):
    """A range of the list, spelt out. Each end is an offset and an index in that message."""

    origin: Origin
    cause: Cause
    first: tuple[int, int]
    last: tuple[int, int]
    events: int
    seconds: float  # the latest of the Kafka timestamps
    is_exact: bool


class RejectedList:
    """It goes on from a position with what that had passed. Whatever lay ahead is read, and judged, again."""

    def __init__(self, position: State) -> None:
        saved = position.values.get(_KEY, {})
        self.unlisted: int = saved.get("unlisted", 0)  # events that were counted before the list began
        self.dropped: int = saved.get("dropped", 0)
        self._origins = {Origin(*origin): index for index, origin in enumerate(saved.get("origins", ()))}
        self._causes = {Cause(*cause): index for index, cause in enumerate(saved.get("causes", ()))}
        self._passed = _saved_ranges(position, _PASSED)
        self._saved_ahead = _saved_ranges(position, _AHEAD)
        self._dropped_ahead: int = saved.get("dropped_ahead", 0)

    @property
    def causes(self) -> list[Cause]:
        return list(self._causes)

    def index_of_origin(self, origin: Origin) -> int:
        return self._origins.setdefault(origin, len(self._origins))

    def index_of_cause(self, cause: Cause) -> int:
        return self._causes.setdefault(cause, len(self._causes))

    def add(self, passed: np.ndarray) -> None:
        if len(passed):
            self._passed = np.concatenate([self._passed, passed])
        if len(self._passed) > MOST_RANGES:
            self._passed, dropped = _within(self._passed, MOST_RANGES)
            self.dropped += dropped

    def state(self, ahead: Iterable[np.ndarray]) -> State:
        """`ahead` has those that were counted though good events still wait before them."""
        self._passed = joined(self._passed, self._passed["origin"])
        kept_ahead, dropped_ahead = _within(np.concatenate([no_ranges(), *ahead]), MOST_RANGES // 2)
        values = {
            "origins": [list(origin) for origin in self._origins],
            "causes": [list(cause) for cause in self._causes],
            "unlisted": self.unlisted,
            "dropped": self.dropped,
            "dropped_ahead": dropped_ahead,
        }
        return State({_KEY: values}, {_PASSED: as_table(self._passed), _AHEAD: as_table(kept_ahead)})

    def as_saved(self) -> tuple[list[ListedRange], int]:
        """All that the position lists, oldest first, and how many events it has dropped."""
        ranges, origins, causes = np.concatenate([self._passed, self._saved_ahead]), list(self._origins), self.causes
        rows = oldest_first(joined(ranges, ranges["origin"])).tolist()
        entries = [
            ListedRange(
                origins[origin], causes[cause], (offset, item), (last, last_item), count, time / 1000, bool(is_exact)
            )
            for origin, cause, offset, item, last, last_item, count, time, is_exact in rows
        ]
        return entries, self.dropped + self._dropped_ahead


def _saved_ranges(position: State, name: str) -> np.ndarray:
    return from_table(position.arrays[name]) if name in position.arrays else no_ranges()


def _within(ranges: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """With a quarter to spare, so that it is seldom needed. Also gives the count of events that had to be dropped."""
    ranges, quarter = oldest_first(joined(ranges, ranges["origin"])), most // 4
    if len(ranges) <= 3 * quarter:
        return ranges, 0
    old, newest = ranges[:-quarter], ranges[-quarter:]
    old = oldest_first(coarsened(old, old["origin"], quarter))
    return np.concatenate([old[-2 * quarter :], newest]), int(old[: -2 * quarter]["count"].sum())
