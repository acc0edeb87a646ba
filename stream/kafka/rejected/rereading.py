"""Reads listed events from Kafka again. It needs only the learner's rights to describe and read, and joins no group."""

import logging
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

from kafka import TopicPartition, errors

from onnstream.model.errors import Failure
from onnstream.stream.kafka.chunks import ChunkEncoder, Place
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.connection import broker_down
from onnstream.stream.kafka.consumer import Consumer, Cursor
from onnstream.stream.kafka.records import Messages
from onnstream.stream.kafka.rejected.listing import ListedRange, Origin
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.survey import MissingTopic, OffsetSpan, Survey
from onnstream.stream.source import Cause

log = logging.getLogger(__name__)

_STALL_SECONDS = 30


class Reread(NamedTuple):
    origin: Origin
    place: Place
    cause: Cause  # as it was listed
    detail: str | None  # None where this configuration has no such fault to find
    seconds: float  # its Kafka timestamp
    message: bytes | None


class Rereader:
    """Says in the log what it cannot find, and why."""

    def __init__(self, kafka: KafkaSettings, encoders: Mapping[str, ChunkEncoder], offsets: range) -> None:
        """Only these offsets are read. A topic with no encoder is taken for an earlier one of events."""
        self._kafka, self._encoders, self._offsets = kafka, encoders, offsets

    def read(self, entries: Sequence[ListedRange]) -> Generator[Reread, None, None]:
        """A partition at a time, each in its own order."""
        by_origin: dict[Origin, list[ListedRange]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: (entry.origin.topic, entry.origin.partition, entry.first)):
            by_origin[entry.origin].append(entry)
        with closing(Cluster(self._kafka)) as cluster:
            survey = Survey(cluster)
            for origin, listed in by_origin.items():
                if span := self._span_of(origin, listed, survey):
                    yield from self._read_partition(origin, listed, span)

    def _span_of(self, origin: Origin, entries: list[ListedRange], survey: Survey) -> OffsetSpan | None:
        try:
            extent = survey.extents([origin.topic])[origin.topic]
        except MissingTopic:
            _warn(origin, sum(entry.events for entry in entries), "are gone: the topic was deleted")
            return None
        if origin.partition not in extent.spans or (origin.topic_id and extent.id and origin.topic_id != extent.id):
            _warn(origin, sum(entry.events for entry in entries), "are gone: the topic was deleted and created again")
            return None
        return extent.spans[origin.partition]

    def _read_partition(self, origin: Origin, entries: list[ListedRange], span: OffsetSpan) -> Iterator[Reread]:
        readable = range(max(span.first, self._offsets.start), min(span.end, self._offsets.stop))
        encoder = self._encoders.get(origin.topic) or self._encoders[self._kafka.topic]
        found: Counter[ListedRange] = Counter()
        # Said first, since a reader who has seen enough never gets to the end.
        _warn_of_removed(origin, [e for e in entries if max(e.first[0], self._offsets.start) < span.first], span.first)
        for messages in self._messages(origin, _stretches(entries, readable)):
            for entry, reread in _matches(entries, messages, encoder):
                found[entry] += 1
                yield reread
        whole = [entry for entry in entries if entry.first[0] >= readable.start and entry.last[0] in self._offsets]
        _warn_of_miscounts(origin, whole, found)

    def _messages(self, origin: Origin, stretches: list[range]) -> Iterator[Messages]:
        if not stretches:
            return
        partition = TopicPartition(origin.topic, origin.partition)
        with closing(Consumer(self._kafka, {partition: Cursor(stretches[0].start)})) as consumer:
            for stretch in stretches:
                if consumer.positions[partition] < stretch.start:
                    consumer.skip_to(partition, stretch.start)
                while consumer.positions[partition] < stretch.stop:
                    if messages := self._poll(consumer, partition):
                        yield messages.split_at(self._offsets.stop)[0]

    def _poll(self, consumer: Consumer, partition: TopicPartition) -> Messages | None:
        """Waits until the position moves."""
        start, deadline = consumer.positions[partition], time.monotonic() + _STALL_SECONDS
        while time.monotonic() < deadline:
            try:
                messages = consumer.poll([partition]).get(partition)
            except errors.OffsetOutOfRangeError:
                raise Failure(
                    f'Offset {start} of partition {partition.partition} of "{partition.topic}" was removed just now. '
                    "Run the command again"
                ) from None
            except errors.AuthorizationError as error:
                raise Failure(
                    f'The Kafka user may not read "{partition.topic}". Grant it in the cluster\'s ACLs ({error})'
                ) from None
            except errors.KafkaError as error:
                raise broker_down(self._kafka, error) from None
            if consumer.positions[partition] > start:
                return messages
        raise broker_down(self._kafka, TimeoutError("it has messages, and none arrive"))


def _stretches(entries: list[ListedRange], readable: range) -> list[range]:
    stretches = (range(max(entry.first[0], readable.start), min(entry.last[0] + 1, readable.stop)) for entry in entries)
    return [stretch for stretch in stretches if stretch]


def _matches(entries: list[ListedRange], messages: Messages, encoder: ChunkEncoder) -> list[tuple[ListedRange, Reread]]:
    if not messages.values:
        return []
    offsets = messages.offsets.tolist()
    indexes = {offset: index for index, offset in enumerate(offsets)}
    rejected = sorted(encoder.encode(messages).rejected, key=lambda rejected: rejected.cause)
    details = {cause: {r.place: r.detail for r in alike} for cause, alike in groupby(rejected, lambda r: r.cause)}
    matches = {}
    for entry in entries:
        if entry.last[0] < offsets[0] or entry.first[0] > offsets[-1]:
            continue
        faults = details.get(entry.cause, {})
        if entry.is_exact:
            within = offsets[bisect_left(offsets, entry.first[0]) : bisect_right(offsets, entry.last[0])]
            places = [Place(offset, entry.first[1]) for offset in within]
        else:
            places = [place for place in faults if entry.first <= place <= entry.last]
        for place in places:
            index = indexes[place.offset]
            seconds, message = messages.times.item(index), messages.values[index]
            matches[place] = entry, Reread(entry.origin, place, entry.cause, faults.get(place), seconds, message)
    return [matches[place] for place in sorted(matches)]


def _warn_of_removed(origin: Origin, entries: list[ListedRange], oldest: int) -> None:
    if entries:
        events = sum(min(e.events, oldest - e.first[0]) if e.is_exact else e.events for e in entries)
        some = "" if all(entry.is_exact or entry.last[0] < oldest for entry in entries) else ", or some of them"
        _warn(origin, events, f"are gone{some}: retention or a deletion has removed the offsets before {oldest}")


def _warn_of_miscounts(origin: Origin, entries: list[ListedRange], found: Counter[ListedRange]) -> None:
    if lacking := sum(entry.events - found[entry] for entry in entries if entry.is_exact):
        _warn(origin, lacking, "are gone: compaction has removed them, or the broker has lost them")
    coarse = [entry for entry in entries if not entry.is_exact and found[entry] != entry.events]
    if coarse:
        _warn(
            origin,
            sum(entry.events for entry in coarse),
            f"lie in coarse ranges, where decoding finds {sum(found[entry] for entry in coarse):,}. It needs the "
            "configuration and the schemas by which they were rejected, and a topic that was not compacted",
        )


def _warn(origin: Origin, events: int, fate: str) -> None:
    log.warning('%s rejected event(s) of partition %d of "%s" %s', f"{events:,}", origin.partition, origin.topic, fate)
