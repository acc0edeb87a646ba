"""The events of one partition that have been fetched and not yet handed on."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.stream.kafka.chunks import Chunk, Place, Rejected
from onnstream.stream.kafka.consumer import Cursor
from onnstream.stream.kafka.ordering.clock import LONG_LEAP_SECONDS, WITNESSES, steady_times


class Bookmark(NamedTuple):
    """All that a checkpoint keeps of a partition."""

    offset: int
    item: int = 0
    time: float | None = None  # the steady time of the last event handed on, unless that is in doubt
    epoch: int = -1  # of a leader whose log reached that offset, where known


class PartitionQueue:
    def __init__(self, empty: Batch, start: Bookmark) -> None:
        self.end = start.offset  # the partition's end offset when last looked at
        self.written = start.offset  # past the end where an open transaction hid messages then
        self.next_offset = start.offset  # of the next fetch
        self.time = start.time
        self.has_given = False  # any event, since this queue was made
        self.starving = False  # the merge can't go on without more from this partition
        self.looks_ahead = 0  # so many events past the next batch are needed too
        self._start = Place(start.offset, start.item)
        self._events = empty
        self._places = np.empty((0, 2), np.int64)
        self._rejected: list[Rejected] = []
        self._epochs = {start.epoch: start.offset}  # the offset that each epoch's log is known to reach

    def __len__(self) -> int:
        return len(self._events)

    @property
    def at_end(self) -> bool:
        return self.next_offset >= self.end

    @property
    def blocked(self) -> bool:
        """It has more, of unknown times, which can't be read until a transaction ends."""
        return self.written > self.end

    @property
    def cursor(self) -> Cursor:
        """Of the next fetch."""
        return Cursor(self.next_offset, self._epoch_at(self.next_offset))

    @property
    def place(self) -> Place:
        """Of the next event to hand on."""
        return Place(*self._places[0].tolist()) if len(self) else max(self._start, Place(self.next_offset))

    @property
    def places(self) -> np.ndarray:
        """Of the events that wait: int64 [events, 2], offset and item."""
        return self._places

    @property
    def events(self) -> Batch:
        """Those that wait."""
        return self._events

    def bookmark(self) -> Bookmark:
        return Bookmark(*self.place, self.time, self._epoch_at(self.place.offset))

    def add(self, chunk: Chunk | None, next_offset: int, epochs: Mapping[int, int]) -> None:
        self.next_offset, self.starving = next_offset, False
        self._epochs |= {epoch: min(reached, next_offset) for epoch, reached in epochs.items()}
        if chunk:
            seen = bisect_left(chunk.places, self._start, key=Place._make)  # where a checkpoint fell inside a message
            self._events = Batch.concat([self._events, chunk.events[seen:]])
            self._places = np.concatenate([self._places, chunk.places[seen:]])
            self._rejected.extend(rejected for rejected in chunk.rejected if rejected.place >= self._start)

    def peek_times(self, count: int) -> np.ndarray:
        """The steady times of up to `count` events, as far as their witnesses have been fetched."""
        previous = -math.inf if self.time is None else self.time
        return steady_times(self._events.times, count, previous, self.at_end)

    def take(self, count: int, last_time: float) -> Batch:
        taken, self._events, self._places = self._events[:count], self._events[count:], self._places[count:]
        # A partition's last events have too few witnesses to take its bookmark far.
        if len(self) >= WITNESSES or (self.time is not None and last_time <= self.time + LONG_LEAP_SECONDS):
            self.time = last_time
        self.has_given = True
        return taken

    def take_rejected(self) -> list[Rejected]:
        """Those that were fetched since the last call."""
        fetched, self._rejected = self._rejected, []
        return fetched

    def _epoch_at(self, offset: int) -> int:
        return min((epoch for epoch, reached in self._epochs.items() if epoch >= 0 and reached >= offset), default=-1)
