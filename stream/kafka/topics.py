"""Where the learner stands in a topic: its start, new partitions, and offsets that Kafka has lost."""

import logging
import math
from dataclasses import replace
from datetime import datetime
from itertools import zip_longest
from typing import Any

from kafka import TopicPartition

from onnstream.model.errors import Failure
from onnstream.stream.kafka.chunks import ChunkEncoder, Place
from onnstream.stream.kafka.cluster import Unsettled
from onnstream.stream.kafka.ordering.queues import Bookmark, PartitionQueue
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.survey import OffsetSpan, Survey, TopicExtent
from onnstream.stream.status import spell_time

log = logging.getLogger(__name__)

_SKEW_SECONDS = 3600  # how far an event's own time may run ahead of its Kafka timestamp, at a start by time


class Topic:
    def __init__(
        self,
        name: str,
        encoder: ChunkEncoder,
        kafka: KafkaSettings,
        saved: dict[str, Any] | None,
        files_end: float | None = None,  # the time to start at, for a model that goes on from files
    ) -> None:
        self.name = name
        self.queues: list[PartitionQueue] = []  # by partition; none until the first `update`, unless saved
        self._kafka = kafka
        self._empty = encoder.encoder.empty()
        self._id: str | None = None
        self._too_early, self._too_early_logged = 0, 0
        self._not_before = kafka.start.timestamp() if isinstance(kafka.start, datetime) else files_end
        # After a start in the past: each partition's end at that moment, or None once it has given an event.
        self._untouched: list[int | None] = []
        self._read_before: list[int] = []  # the offsets that had been reached when `accept` sent the learner back
        if saved:
            self._untouched, self._read_before = saved["untouched"], saved["read_before"]
            self._id, self._not_before = saved["id"], saved["not_before"]
            self.queues = [self._queue(Bookmark(*bookmark)) for bookmark in saved["partitions"]]
        self.encoder = replace(encoder, not_before=-math.inf if self._not_before is None else self._not_before)

    def partitions(self) -> dict[TopicPartition, PartitionQueue]:
        return {TopicPartition(self.name, number): queue for number, queue in enumerate(self.queues)}

    def state(self) -> dict[str, Any]:
        bookmarks = [list(queue.bookmark()) for queue in self.queues]
        return {
            "id": self._id,
            "not_before": self._not_before,
            "partitions": bookmarks,
            "untouched": self._untouched_now(),
            "read_before": self._read_before,
        }

    def read_again_until(self, later: dict[str, Any]) -> None:
        """Takes a later state of this topic. What has expired up to there was skipped, and is no reason to stop."""
        if later["id"] == self._id:
            offsets = (offset for offset, *_ in later["partitions"])
            self._read_before = list(map(max, zip_longest(offsets, later["read_before"], fillvalue=0)))

    def update(self, extent: TopicExtent, survey: Survey, *, extend: bool) -> None:
        """Checks the offsets against what the topic holds now. With `extend`, reads on to its present end."""
        if not self.queues:
            self._begin(extent.spans, survey)
        elif self._is_recreated(extent):
            self._lose(f'The topic "{self.name}" was deleted and created again, so the saved offsets mean nothing')
            self._untouched, self._read_before = [], []
            self.queues = [self._queue(Bookmark(span.first)) for span in extent.spans.values()]
        self._id = extent.id

        epochs = {number: queue.cursor.epoch for number, queue in enumerate(self.queues)}
        replaced = {number: epoch for number, epoch in epochs.items() if 0 <= epoch < extent.spans[number].epoch}
        epoch_ends = survey.epoch_ends(self.name, replaced)
        for number, span in extent.spans.items():
            if number < len(self.queues):
                self._check(number, span, epoch_ends.get(number))
            elif extend:
                log.info('Reading the new partition %d of "%s"', number, self.name)
                self.queues.append(self._queue(Bookmark(span.first)))
            else:
                break
            queue = self.queues[number]
            if extend or span.written < queue.end:
                queue.end, queue.written = span.end, span.written

    def count_too_early(self, events: int) -> None:
        self._too_early += events
        if self._too_early > 2 * self._too_early_logged:
            self._too_early_logged = self._too_early
            log.info('Left out %d events of "%s" so far, dated before its start', self._too_early, self.name)

    def _begin(self, spans: dict[int, OffsetSpan], survey: Survey) -> None:
        start, is_latest, has_gap = f"{self._kafka.start} ([kafka] start)", False, False
        if self._not_before is None:
            is_latest = self._kafka.start == "latest"
            offsets = {number: span.end if is_latest else span.first for number, span in spans.items()}
        else:
            offsets = survey.offsets_at(self.name, spans, self._not_before - _SKEW_SECONDS)
            firsts = survey.offsets_at(self.name, spans, self._not_before)
            has_gap = any(0 < span.first == firsts[number] for number, span in spans.items())
            start = start if self._kafka.states_start else f"{spell_time(self._not_before)}, where the files end"
        self.queues = [self._queue(Bookmark(offset)) for offset in offsets.values()]
        self._untouched = [] if is_latest else [span.end for span in spans.values()]
        log.info('No saved offsets for "%s": starting at %s', self.name, start)
        if has_gap:
            log.warning('"%s" does not reach back to that time: any events up to its oldest are missed', self.name)

    def _untouched_now(self) -> list[int | None]:
        return [None if queue.has_given else end for queue, end in zip(self.queues, self._untouched, strict=False)]

    def _has_yet_to_start(self, number: int, span: OffsetSpan) -> bool:
        """Whether the partition's oldest message is as good a start as the one that was chosen.

        It is not if messages are gone that were written while the other partitions were being learned.
        """
        ends = self._untouched_now()
        end = ends[number] if number < len(ends) else None
        return end is not None and (span.first <= end or None not in ends)

    def _is_recreated(self, extent: TopicExtent) -> bool:
        is_smaller = len(extent.spans) < len(self.queues)
        if not (self._id and extent.id):
            return is_smaller
        if self._id == extent.id and is_smaller:  # a topic never loses a partition
            raise Unsettled(
                f"The Kafka brokers that answer know only {len(extent.spans)} of the {len(self.queues)} partitions of "
                f'"{self.name}". They are behind with the news from their controller'
            )
        return self._id != extent.id

    def _check(self, number: int, span: OffsetSpan, epoch_end: int | None) -> None:
        """`epoch_end` is given where a new leader has followed the one that wrote what was read last."""
        queue, name = self.queues[number], f'partition {number} of "{self.name}"'
        read_before = self._read_before[number] if number < len(self._read_before) else 0
        if queue.next_offset < span.first and self._has_yet_to_start(number, span):
            log.warning("The oldest messages of %s expired before any was learned: starting at %d", name, span.first)
            self._move(number, Bookmark(span.first))
        elif queue.next_offset < span.first <= read_before:
            first, last = queue.place.offset, span.first - 1
            log.warning("Offsets %d to %d of %s have expired, and cannot be read again", first, last, name)
            self._move(number, Bookmark(span.first))
        elif queue.next_offset < span.first:
            self._lose(
                f"Offsets {queue.place.offset} to {span.first - 1} of {name} are lost: "
                "retention or a deletion removed them before they were learned"
            )
            self._move(number, Bookmark(span.first))
        elif epoch_end is not None and queue.place <= Place(epoch_end) < Place(queue.next_offset):
            log.warning("A new leader of %s lacks messages from offset %d on. None was learned yet", name, epoch_end)
            self._move(number, queue.bookmark())
        elif epoch_end is not None and epoch_end < queue.next_offset:
            self._lose(
                f"A new leader of {name} has another history from offset {epoch_end} on, "
                f"and the learner has read up to offset {queue.place.offset}: the broker has lost messages"
            )
            self._move(number, Bookmark(max(epoch_end, span.first)))
        elif queue.next_offset > span.written or 0 <= span.epoch < queue.cursor.epoch:
            fault = f"ends at {span.written}" if queue.next_offset > span.written else "has an earlier leader's log"
            self._lose(
                f"The learner has read {name} up to offset {queue.next_offset}, but it {fault}: "
                "the topic was recreated, or the broker has lost messages"
            )
            self._move(number, Bookmark(min(span.end, queue.place.offset) if self._id else span.first))

    def _move(self, number: int, start: Bookmark) -> None:
        old = self.queues[number]
        new = self.queues[number] = self._queue(start._replace(time=old.time))
        new.end, new.written, new.has_given = max(old.end, start.offset), old.written, old.has_given

    def _lose(self, what: str) -> None:
        if self._kafka.on_lost_offsets == "stop":
            raise Failure(
                f'{what}. To go on with what the topic holds, start once with [kafka] on_lost_offsets = "continue" '
                "(ONNSTREAM_KAFKA__ON_LOST_OFFSETS=continue)"
            )
        log.warning("%s. Going on with what the topic holds ([kafka] on_lost_offsets)", what)

    def _queue(self, start: Bookmark) -> PartitionQueue:
        return PartitionQueue(self._empty, start)
