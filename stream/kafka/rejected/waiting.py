"""The rejected events of one partition, from their fetch until the learner's position has passed them."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from onnstream.stream.kafka.chunks import Place, Rejected
from onnstream.stream.kafka.ordering.queues import PartitionQueue
from onnstream.stream.kafka.rejected.listing import Origin, RejectedList
from onnstream.stream.kafka.rejected.ranges import RANGE, coarsened, joined, no_ranges
from onnstream.stream.source import Cause, sortable

_MOST_RANGES = 4096  # or one for each cause between each two waiting events, if those are more
_MOST_LETTERS, _MOST_LETTER_BYTES = 1000, 1 << 20


class WaitingRejections:
    """One good event can wait before a flood of any length, so they are held as ranges."""

    def __init__(self, origin: Origin, queue: PartitionQueue, listed: RejectedList, counted_until: Place) -> None:
        self.origin, self.queue = origin, queue
        self.counted_until = counted_until  # a checkpoint keeps it, since it may lie past the position
        self._listed = listed
        self._ranges = no_ranges()
        self._uncounted: deque[tuple[Place, Place, Cause, int]] = deque()  # each range's ends, cause and count
        self._letters: deque[Rejected] = deque()
        self._letter_bytes = 0

    @property
    def has_any_due(self) -> bool:
        """Now or later: any that is yet to be counted or copied."""
        return bool(self._uncounted or self._letters)

    def add(self, fetched: Sequence[Rejected]) -> None:
        self._pass_on()
        index, index_of = self._listed.index_of_origin(self.origin), self._listed.index_of_cause
        rows = [(index, index_of(r.cause), *r.place, *r.place, 1, r.milliseconds, True) for r in fetched]
        ranges = np.concatenate([self._ranges, np.array(rows, RANGE)])
        ranges = joined(ranges, self._groups(ranges))
        self._ranges = coarsened(ranges, self._groups(ranges), _MOST_RANGES) if len(ranges) > _MOST_RANGES else ranges

        causes, uncounted = self._listed.causes, self._ranges[~_before(self._ranges, self.counted_until)]
        self._uncounted = deque(
            sorted(
                (Place(offset, item), Place(last_offset, last_item), causes[cause], count)
                for _, cause, offset, item, last_offset, last_item, count, *_ in uncounted.tolist()
            )
        )

    def count_before(self, events: int) -> Counter[Cause]:
        """Counts those that have at most so many of the queue's events before them, each only once."""
        counts: Counter[Cause] = Counter()
        if self._uncounted:
            places = self.queue.places
            until = Place(*places[events].tolist()) if events < len(places) else None
            while self._uncounted and (until is None or self._uncounted[0][0] < until):
                _, last, cause, count = self._uncounted.popleft()
                counts[cause] += count
                self.counted_until = max(self.counted_until, Place(last.offset, last.item + 1))
        return counts

    def settle(self) -> np.ndarray:
        """Lists those that the position has passed, and gives the others that have been counted."""
        self._pass_on()
        return self._ranges[_before(self._ranges, self.counted_until)]

    def hold_letter(self, rejected: Rejected) -> None:
        self._letters.append(rejected)
        self._letter_bytes += len(rejected.message or b"")

    def due_letters(self) -> list[Rejected]:
        """Those that the position has passed, so that a restart repeats none, and any that there is no room for."""
        due = []
        while self._letters and (
            self._letters[0].place < self.queue.place
            or len(self._letters) > _MOST_LETTERS
            or self._letter_bytes > _MOST_LETTER_BYTES
        ):
            due.append(self._letters.popleft())
            self._letter_bytes -= len(due[-1].message or b"")
        return due

    def _pass_on(self) -> None:
        is_passed = _before(self._ranges, min(self.queue.place, self.counted_until))
        self._listed.add(self._ranges[is_passed])
        self._ranges = self._ranges[~is_passed]

    def _groups(self, ranges: np.ndarray) -> np.ndarray:
        """No range may reach across a place where the position or the count can stand."""
        events_before = np.searchsorted(sortable(*self.queue.places.T), sortable(ranges["offset"], ranges["item"]))
        return 2 * events_before + _before(ranges, self.counted_until)


def _before(ranges: np.ndarray, place: Place) -> np.ndarray:
    return (ranges["offset"] < place.offset) | ((ranges["offset"] == place.offset) & (ranges["item"] < place.item))
