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
        self._pieces = [empty]  # the events, as they were fetched. Joining them would copy all their keys
        self._times, self._places = np.empty(0), np.empty((0, 2), np.int64)
        self._rejected: list[Rejected] = []
        self._epochs = {start.epoch: start.offset}  # the offset that each epoch's log is known to reach

    def __len__(self) -> int:
        return len(self._times)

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
        self._pieces = [Batch.concat(self._pieces)]
        return self._pieces[0]

    def bookmark(self) -> Bookmark:
        return Bookmark(*self.place, self.time, self._epoch_at(self.place.offset))

    def add(self, chunk: Chunk | None, next_offset: int, epochs: Mapping[int, int]) -> None:
        self.next_offset, self.starving = next_offset, False
        self._epochs |= {epoch: min(reached, next_offset) for epoch, reached in epochs.items()}
        if chunk:
            events, places = chunk.events, chunk.places
            if len(places) and Place(*places[0].tolist()) < self._start:  # a checkpoint fell inside a message
                seen = bisect_left(places, self._start, key=Place._make)
                events, places = events[seen:], places[seen:]
            if len(places):
                self._pieces = [*self._pieces, events] if len(self) else [events]
                self._times = np.concatenate([self._times, events.times])
                self._places = np.concatenate([self._places, places])
            self._rejected.extend(rejected for rejected in chunk.rejected if rejected.place >= self._start)

    def peek_times(self, count: int) -> np.ndarray:
        """The steady times of up to `count` events, as far as their witnesses have been fetched."""
        return self._steady_times(count, self.at_end)

    def certain_times(self, count: int) -> np.ndarray:
        """As `peek_times`, of the events that have so many behind them that nothing depends on what else is fetched."""
        return self._steady_times(min(count, max(0, len(self) - WITNESSES - 1)), at_end=False)

    def first_events(self, count: int) -> list[Batch]:
        """In pieces."""
        whole, rest = self._whole_pieces_in(count)
        return [*self._pieces[:whole], self._pieces[whole][:rest]]

    def drop(self, count: int, last_time: float) -> None:
        whole, rest = self._whole_pieces_in(count)
        self._pieces[: whole + 1] = [self._pieces[whole][rest:]]
        self._times, self._places = self._times[count:], self._places[count:]
        # A partition's last events have too few witnesses to take its bookmark far.
        if len(self) >= WITNESSES or (self.time is not None and last_time <= self.time + LONG_LEAP_SECONDS):
            self.time = last_time
        self.has_given = True

    def take_rejected(self) -> list[Rejected]:
        """Those that were fetched since the last call."""
        fetched, self._rejected = self._rejected, []
        return fetched

    def _steady_times(self, count: int, at_end: bool) -> np.ndarray:
        return steady_times(self._times, count, -math.inf if self.time is None else self.time, at_end)

    def _whole_pieces_in(self, count: int) -> tuple[int, int]:
        """How many lie before the one in which the first `count` events end, and how many events that one gives."""
        whole = 0
        while count > len(self._pieces[whole]):
            whole, count = whole + 1, count - len(self._pieces[whole])
        return whole, count

    def _epoch_at(self, offset: int) -> int:
        return min((epoch for epoch, reached in self._epochs.items() if epoch >= 0 and reached >= offset), default=-1)
