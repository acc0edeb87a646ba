"""Merges partitions by time. The order depends on what they hold, and never on when it was fetched."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnstream.model.batch import Batch
from onnstream.stream.kafka.ordering.queues import PartitionQueue


@dataclass(frozen=True)
class Run:
    """The next events in merged order, still in their queues."""

    queues: Sequence[PartitionQueue]
    owners: np.ndarray  # the index of each event's queue
    times: np.ndarray  # each event's steady time
    clock: np.ndarray  # the latest of those so far, which is what events are ordered by
    starved: bool  # shorter than asked for only because a partition with a backlog has yet to be fetched

    def __len__(self) -> int:
        return len(self.owners)

    def first(self, count: int) -> "Run":
        return self.between(0, count)

    def between(self, start: int, end: int) -> "Run":
        return Run(self.queues, self.owners[start:end], self.times[start:end], self.clock[start:end], self.starved)

    def take(self) -> Batch:
        """Removes the events from their queues. The run must not be empty."""
        events = self.events()
        self.drop()
        return events

    def events(self) -> Batch:
        counts = np.bincount(self.owners).tolist()
        parts = [part for owner, count in enumerate(counts) if count for part in self.queues[owner].first_events(count)]
        if len(parts) == 1:
            return parts[0]
        narrow = self.owners.astype(np.min_scalar_type(len(counts)))  # NumPy sorts those by radix
        return Batch.woven(parts, narrow.argsort(kind="stable"))

    def drop(self) -> None:
        last_times = np.empty(len(self.queues))
        last_times[self.owners] = self.times  # of those assigned to one place, the last stays
        for owner, count in enumerate(np.bincount(self.owners).tolist()):
            if count:
                self.queues[owner].drop(count, last_times.item(owner))


def next_run(queues: Sequence[PartitionQueue], count: int, *, pass_blocked: bool = False) -> Run:
    """Up to `count` events, as if taking the earliest head each time. Ties go to the lower partition.

    The run ends where a blocked partition's next event is needed, unless such partitions are to be passed over.
    """
    heads = [queue.peek_times(count) for queue in queues]
    sizes = [len(times) for times in heads]
    clock = np.concatenate([np.maximum.accumulate(times) for times in heads])
    order = np.argsort(clock, kind="stable")[:count]
    owners = np.repeat(np.arange(len(queues)), sizes)[order]

    # Past the last fetched event of a partition that has more, its next one might come first.
    certain, starved = len(order), False
    for owner in np.flatnonzero(np.bincount(owners, minlength=len(queues)) == sizes).tolist():
        queue = queues[owner]
        if not queue.at_end or (queue.blocked and not pass_blocked):
            reach = int(np.flatnonzero(owners == owner)[-1]) + 1 if sizes[owner] else 0
            certain = min(certain, reach)
            if reach < count and not queue.at_end:
                queue.starving = starved = True
    return Run(queues, owners, np.concatenate(heads)[order], clock[order], starved).first(certain)
