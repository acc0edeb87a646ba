"""The events of one partition that have been fetched and not yet handed on."""

import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

import numpy as np

from model.batch import Batch
from stream.kafka.chunks import Chunk, Place, Rejected
from stream.kafka.ordering.clock import WITNESSES, steady_times


class Bookmark(NamedTuple):
    """All that a checkpoint keeps of a partition."""

    offset: int
    item: int = 0
    time: float | None = None  # the steady time of the last event handed on


class PartitionQueue:
    def __init__(self, empty: Batch, start: Bookmark) -> None:
        self.end = start.offset  # the partition's end offset when last looked at
        self.next_offset = start.offset  # of the next fetch
        self.time = start.time
        self.starving = False  # the merge can't go on without more from this partition
        self._start = Place(start.offset, start.item)
        self._events = empty
        self._places = np.empty((0, 2), np.int64)
        self._rejected: deque[Rejected] = deque()

    def __len__(self) -> int:
        return len(self._events)

    @property
    def at_end(self) -> bool:
        return self.next_offset >= self.end

    @property
    def place(self) -> Place:
        """Of the next event to hand on."""
        return Place(*self._places[0].tolist()) if len(self) else max(self._start, Place(self.next_offset))

    def bookmark(self) -> Bookmark:
        return Bookmark(*self.place, self.time)

    def add(self, chunk: Chunk | None, next_offset: int) -> None:
        self.next_offset, self.starving = next_offset, False
        if chunk:
            seen = bisect_left(chunk.places, self._start, key=Place._make)  # where a checkpoint fell inside a message
            self._events = Batch.concat([self._events, chunk.events[seen:]])
            self._places = np.concatenate([self._places, chunk.places[seen:]])
            self._rejected.extend(rejected for rejected in chunk.rejected if rejected.place >= self._start)

    def peek_times(self, count: int, now: float, leap: float) -> np.ndarray:
        """The steady times of up to `count` events. Before the partition's end, a leap may cut them short."""
        previous = -math.inf if self.time is None else self.time
        return steady_times(self._events.times[: count + WITNESSES], previous, self.at_end, now, leap)[:count]

    def take(self, count: int, last_time: float) -> Batch:
        taken, self._events, self._places = self._events[:count], self._events[count:], self._places[count:]
        self.time = last_time
        return taken

    def take_rejected(self) -> list[Rejected]:
        """Those that `place` has passed, so that each is counted once however often the learner restarts."""
        passed = []
        while self._rejected and self._rejected[0].place < self.place:
            passed.append(self._rejected.popleft())
        return passed
