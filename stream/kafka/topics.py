"""Where the learner stands in a topic: its start, new partitions, and offsets that Kafka has lost."""

import logging
import math
from dataclasses import replace
from datetime import datetime
from typing import Any

from kafka import TopicPartition

from model.errors import Failure
from stream.kafka.chunks import ChunkEncoder
from stream.kafka.cluster import Cluster, OffsetSpan, TopicExtent
from stream.kafka.ordering.queues import Bookmark, PartitionQueue
from stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_SKEW_SECONDS = 3600  # how far an event's own time may run ahead of its Kafka timestamp, at a start by time


class Topic:
    def __init__(self, name: str, encoder: ChunkEncoder, kafka: KafkaSettings, saved: dict[str, Any] | None) -> None:
        self.name = name
        self.queues: list[PartitionQueue] = []  # by partition; none until the first `update`, unless saved
        self._kafka = kafka
        self._empty = encoder.encoder.empty()
        self._id: str | None = None
        self._too_early, self._too_early_logged = 0, 0
        self._not_before = kafka.start.timestamp() if isinstance(kafka.start, datetime) else None
        if saved:
            self._id, self._not_before = saved["id"], saved["not_before"]
            self.queues = [self._queue(Bookmark(*bookmark)) for bookmark in saved["partitions"]]
        self.encoder = replace(encoder, not_before=-math.inf if self._not_before is None else self._not_before)

    def partitions(self) -> dict[TopicPartition, PartitionQueue]:
        return {TopicPartition(self.name, number): queue for number, queue in enumerate(self.queues)}

    def state(self) -> dict[str, Any]:
        bookmarks = [list(queue.bookmark()) for queue in self.queues]
        return {"id": self._id, "not_before": self._not_before, "partitions": bookmarks}

    def update(self, extent: TopicExtent, cluster: Cluster, *, extend: bool) -> None:
        """Checks the offsets against what the topic holds now. With `extend`, reads on to its present end."""
        if not self.queues:
            self._begin(extent.spans, cluster)
        elif (self._id and extent.id and self._id != extent.id) or len(extent.spans) < len(self.queues):
            self._lose(f'The topic "{self.name}" was deleted and created again, so the saved offsets mean nothing')
            self.queues = [self._queue(Bookmark(span.first)) for span in extent.spans.values()]
        self._id = extent.id

        for number, span in extent.spans.items():
            if number < len(self.queues):
                self._check(number, span)
            elif extend:
                log.info('Reading the new partition %d of "%s"', number, self.name)
                self.queues.append(self._queue(Bookmark(span.first)))
            if extend:
                self.queues[number].end = span.end

    def truncated(self, number: int, offset: int | None) -> None:
        """The partition's new leader lacks messages that were read: from `offset` on, where that is known."""
        reached = self.queues[number].next_offset
        offset = reached if offset is None else offset
        self._lose(
            f'A new leader of partition {number} of "{self.name}" has another history than the one that was read '
            f"up to offset {reached}. It goes on from offset {offset}"
        )
        self._move(number, min(offset, self.queues[number].place.offset))

    def count_too_early(self, events: int) -> None:
        self._too_early += events
        if self._too_early > 2 * self._too_early_logged:
            self._too_early_logged = self._too_early
            log.info('Left out %d events of "%s" so far, dated before [kafka] start', self._too_early, self.name)

    def _begin(self, spans: dict[int, OffsetSpan], cluster: Cluster) -> None:
        if self._not_before is not None:
            offsets = cluster.offsets_at(self.name, spans, self._not_before - _SKEW_SECONDS)
        else:
            offsets = {n: span.end if self._kafka.start == "latest" else span.first for n, span in spans.items()}
        self.queues = [self._queue(Bookmark(offset)) for offset in offsets.values()]
        log.info('No saved offsets for "%s": starting at %s ([kafka] start)', self.name, self._kafka.start)

    def _check(self, number: int, span: OffsetSpan) -> None:
        queue, name = self.queues[number], f'partition {number} of "{self.name}"'
        if queue.next_offset < span.first:
            self._lose(
                f"Offsets {queue.place.offset} to {span.first - 1} of {name} are lost: "
                "retention or a deletion removed them before they were learned"
            )
            self._move(number, span.first)
        elif queue.next_offset > span.end:
            self._lose(
                f"The learner has read {name} up to offset {queue.next_offset}, but it ends at {span.end}: "
                "the topic was recreated, or the broker has lost messages"
            )
            self._move(number, min(span.end, queue.place.offset) if self._id else span.first)

    def _move(self, number: int, offset: int) -> None:
        end = self.queues[number].end
        self.queues[number] = self._queue(Bookmark(offset, time=self.queues[number].time))
        self.queues[number].end = max(end, offset)

    def _lose(self, what: str) -> None:
        if self._kafka.on_lost_offsets == "stop":
            raise Failure(
                f'{what}. To go on with what the topic holds, start once with [kafka] on_lost_offsets = "continue" '
                "(ONNSTREAM_KAFKA__ON_LOST_OFFSETS=continue)"
            )
        log.warning("%s. Going on with what the topic holds ([kafka] on_lost_offsets)", what)

    def _queue(self, start: Bookmark) -> PartitionQueue:
        return PartitionQueue(self._empty, start)
