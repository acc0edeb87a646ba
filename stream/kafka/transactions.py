"""Notices the partitions that wait behind another producer's open transaction, and says so."""

import logging
import math
import time
from collections.abc import Mapping

from kafka import TopicPartition

from onnstream.stream.kafka.ordering.queues import PartitionQueue

log = logging.getLogger(__name__)

_NOTICE_SECONDS = 2.0  # a transactional producer nearly always has one open, and a short wait for it is no news
_SECONDS_BETWEEN_WARNINGS = 300
_LONGER = 4  # a wait that is so many times longer than the last one logged is logged at once


class BlockedPartitions:
    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0  # that the longest of them has stood still
        self._since: dict[tuple[TopicPartition, int], float] = {}  # by where the transaction begins
        self._warned_at, self._warned_seconds = -math.inf, 0.0
        self._announced: tuple[TopicPartition, int] | None = None

    def update(self, queues: Mapping[TopicPartition, PartitionQueue]) -> None:
        now = time.monotonic()
        places = [(partition, queue.end) for partition, queue in queues.items() if queue.blocked and queue.at_end]
        self._since = {place: self._since.get(place, now) for place in places}
        waits = {place: now - since for place, since in self._since.items() if now - since >= _NOTICE_SECONDS}
        self.count, self.seconds = len(waits), max(waits.values(), default=0.0)

        if self._announced and self._announced not in waits:
            log.info("The transaction in %s has ended", _name(*self._announced))
            self._announced = None
        is_due = now - self._warned_at >= _SECONDS_BETWEEN_WARNINGS or self.seconds >= _LONGER * self._warned_seconds
        if waits and is_due:
            self._warned_at, self._warned_seconds = now, self.seconds
            self._announced = max(waits, key=waits.__getitem__)
            log.warning(
                "Learning waits for another producer's open transaction in %s, for %.0f s so far (blocked partitions: "
                "%d). Nothing is lost: it goes on when the transaction is committed or aborted",
                _name(*self._announced),
                self.seconds,
                self.count,
            )


def report_unread(queues: Mapping[TopicPartition, PartitionQueue]) -> None:
    """For a learner that is to stop at the end, and so waits for no transaction."""
    if places := [(partition, queue.end) for partition, queue in queues.items() if queue.blocked]:
        log.warning(
            "Another producer has an open transaction in %s (blocked partitions: %d). "
            "What lies behind it, or needs it for its label, is left for the next start",
            _name(*places[0]),
            len(places),
        )


def _name(partition: TopicPartition, offset: int) -> str:
    return f'partition {partition.partition} of "{partition.topic}" at offset {offset}'
