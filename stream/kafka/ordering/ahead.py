"""Merges many batches of a backlog at once, since merging has a fixed cost that is large beside a small batch."""

from collections.abc import Sequence

import numpy as np

from onnstream.model.batch import Batch
from onnstream.stream.kafka.ordering.merge import Run
from onnstream.stream.kafka.ordering.queues import PartitionQueue

_LEAST_LOOKED_AT = 4096  # events of each partition


class MergedAhead:
    """Gives what `next_run` would. The queues keep the events that it has given, until it is told to `settle`.

    It must be cleared before anything else takes from the queues, replaces one, or moves a partition's end.
    """

    def __init__(self, *, pass_blocked: bool) -> None:
        self._pass_blocked = pass_blocked
        self._run, self._events = _NO_RUN, Batch.none()
        self._settled = self._given = 0

    @property
    def unsettled(self) -> int:
        return self._given - self._settled

    @property
    def last_time(self) -> float:
        """The steady time of the event that was just taken."""
        return self._run.times.item(self._given - 1)

    def reaches(self, queues: Sequence[PartitionQueue], count: int) -> bool:
        """Whether it has the next `count` events, after merging more if need be. If not, it is clear."""
        if len(self._run) - self._given < count:
            self.clear()
            run = _certain_run(queues, max(count, _LEAST_LOOKED_AT), self._pass_blocked)
            if len(run) < count:
                return False
            self._run = run.first(len(run) - len(run) % count)
            self._events = self._run.events()
        return True

    def peek(self, count: int) -> Run:
        self.settle()
        return self._run.between(self._given, self._given + count)

    def take(self, count: int) -> Batch:
        self._given += count
        return self._events[self._given - count : self._given]

    def settle(self) -> None:
        if self.unsettled:
            self._run.between(self._settled, self._given).drop()
            self._settled = self._given

    def clear(self) -> None:
        self.settle()
        self._run, self._settled, self._given = _NO_RUN, 0, 0


_NO_RUN = Run((), np.empty(0, np.int64), np.empty(0), np.empty(0), starved=False)


def _certain_run(queues: Sequence[PartitionQueue], most: int, pass_blocked: bool) -> Run:
    """Up to the first event that is the last certain one of its partition. A partition with nothing left has no say."""
    heads = {}
    for owner, queue in enumerate(queues):
        if len(queue) or not queue.at_end or (queue.blocked and not pass_blocked):
            heads[owner] = queue.certain_times(most)
            if not len(heads[owner]):
                return _NO_RUN
    if not heads:
        return _NO_RUN
    clocks = {owner: np.maximum.accumulate(times) for owner, times in heads.items()}
    until, first_to_end = min((clock.item(-1), owner) for owner, clock in clocks.items())
    sizes = {owner: c.searchsorted(until, "right" if owner <= first_to_end else "left") for owner, c in clocks.items()}
    times, clock = (np.concatenate([each[owner][:size] for owner, size in sizes.items()]) for each in (heads, clocks))
    order = clock.argsort(kind="stable")
    return Run(queues, np.repeat([*sizes], [*sizes.values()])[order], times[order], clock[order], starved=False)
