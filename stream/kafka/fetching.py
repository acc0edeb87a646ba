"""Fetches and encodes what the partitions' queues ask for, in this process or in worker processes."""

import time
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import NamedTuple, Protocol

from kafka import TopicPartition, errors

from onnstream.model.errors import Failure
from onnstream.model.kernels.threads import available_cpus
from onnstream.stream.formats.registries.interface import RegistryDown
from onnstream.stream.kafka.chunks import Chunk, ChunkEncoder
from onnstream.stream.kafka.cluster import Unsettled
from onnstream.stream.kafka.connection import broker_down
from onnstream.stream.kafka.consumer import Consumer, Cursor
from onnstream.stream.kafka.missing_schemas import NEARBY, MissingSchemas, Wait, last_readable, unreadable_in
from onnstream.stream.kafka.records import Messages
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.workers import WorkerProcess

_FETCH_SECONDS = 0.25
_MOST_ENCODED = 2048  # messages at a time
_EVENTS_IN_SMALL_FETCHES = 16_384  # so that a start is quick, and a flood of rejected messages takes little memory
_POLLS_AHEAD, _MOST_BYTES_AHEAD = 4, 16 << 20  # to see what follows a message whose schema is missing


class Want(NamedTuple):
    events: int  # at least so many, if there are
    end: int  # the offset not to reach


class Delivery(NamedTuple):
    partition: TopicPartition
    chunk: Chunk | None
    next_offset: int
    epochs: dict[int, int]  # as the consumer has them
    registry_down: RegistryDown | None  # why the messages from there on could not be read


class Fetchers(Protocol):
    def fetch(self, wants: Mapping[TopicPartition, Want], *, block: bool) -> list[Delivery]:
        """Some of what is wanted now or was before, in order within each partition. Blocks only briefly."""

    def close(self) -> None: ...


def open_fetchers(
    kafka: KafkaSettings,
    encoders: Mapping[str, ChunkEncoder],
    starts: Mapping[TopicPartition, Cursor],
    missing: MissingSchemas,
) -> Fetchers:
    workers = kafka.workers
    if workers is None:
        workers = min(available_cpus() // 2, 8) if available_cpus() >= 8 else 0
    if not workers:
        return _Fetcher(kafka, encoders, starts, missing)
    shares = [dict(list(starts.items())[first::workers]) for first in range(min(workers, len(starts)))]
    return _Workers([_Fetcher(kafka, encoders, share, missing) for share in shares])


class _Fetcher:
    """Connects at its first fetch, so that until then it can be sent to a worker."""

    def __init__(
        self,
        kafka: KafkaSettings,
        encoders: Mapping[str, ChunkEncoder],
        starts: Mapping[TopicPartition, Cursor],
        missing: MissingSchemas,
    ) -> None:
        self.starts = starts
        self._kafka, self._encoders, self._missing = kafka, encoders, missing
        self._consumer: Consumer | None = None
        self._held: dict[TopicPartition, Messages] = {}  # came after the end that was asked for, or lack their schema
        self._waiting: set[TopicPartition] = set()  # for the schema of the first that is held
        self._events = 0  # that it has encoded

    def fetch(self, wants: Mapping[TopicPartition, Want], *, block: bool) -> list[Delivery]:
        if not block and not (wants := self._one_at_hand(wants)):
            return []
        consumer = self._consumer = self._consumer or Consumer(self._kafka, self.starts)
        deadline = time.monotonic() + _FETCH_SECONDS
        chunks: dict[TopicPartition, list[Chunk]] = {partition: [] for partition in wants}
        unmet, waits = set(wants), dict[TopicPartition, RegistryDown]()
        while unmet and time.monotonic() < deadline:
            if unmet.isdisjoint(self._held):
                self._held |= self._poll(consumer, unmet)
            for partition in unmet & self._held.keys():
                try:
                    chunk, wait = self._encode_held(consumer, partition, wants[partition].end)
                except RegistryDown as outage:
                    waits[partition] = outage
                    unmet.clear()  # each further try could take seconds
                    break
                chunks[partition].append(chunk)
                self._count(consumer, len(chunk.events))
                if wait:
                    waits[partition] = wait.cause
            unmet = {
                partition
                for partition in unmet
                if partition not in waits
                and self._reached(consumer, partition) < wants[partition].end
                and sum(len(chunk.events) for chunk in chunks[partition]) < wants[partition].events
            }
        return [
            Delivery(
                partition,
                Chunk.concat(got) if got else None,
                min(self._reached(consumer, partition), wants[partition].end),
                dict(consumer.epochs[partition]),
                waits.get(partition),
            )
            for partition, got in chunks.items()
        ]

    def close(self) -> None:
        if self._consumer:
            self._consumer.close()

    def _count(self, consumer: Consumer, events: int) -> None:
        if self._events < _EVENTS_IN_SMALL_FETCHES <= self._events + events:
            consumer.enlarge_fetches()
        self._events += events

    def _one_at_hand(self, wants: Mapping[TopicPartition, Want]) -> dict[TopicPartition, Want]:
        """A want that needs no wait. A little work now and then keeps the step fed, where much at once would not."""
        if not (self._consumer and wants) or self._waiting:
            return {}
        if self._held.keys().isdisjoint(wants):
            self._held |= self._poll(self._consumer, set(wants), block=False)
        return next(({p: want._replace(events=0)} for p, want in wants.items() if p in self._held), {})

    def _encode_held(self, consumer: Consumer, partition: TopicPartition, end: int) -> tuple[Chunk, Wait | None]:
        """Up to the end, or to a message whose schema has to be waited for."""
        encoder, held = self._encoders[partition.topic], self._held[partition]
        if partition in self._waiting:
            end = min(end, int(held.offsets[0]) + 1)
        elif len(held.offsets) > _MOST_ENCODED:
            end = min(end, int(held.offsets[_MOST_ENCODED]))
        messages = held.split_at(end)[0]
        chunk = encoder.encode(messages)
        if wait := self._first_wait(consumer, partition, messages, chunk):
            end, chunk = wait.offset, encoder.encode(messages.split_at(wait.offset)[0])
            self._waiting.add(partition)
        else:
            self._waiting.discard(partition)
        rest = self._held.pop(partition).split_at(end)[1]
        if rest.values:
            self._held[partition] = rest
        return chunk, wait

    def _first_wait(
        self, consumer: Consumer, partition: TopicPartition, messages: Messages, chunk: Chunk
    ) -> Wait | None:
        if len(chunk.events):
            self._missing.note_readable(partition.topic)
        if self._kafka.on_missing_schema == "reject" or not (due := unreadable_in(messages, chunk)):
            return None
        ahead = self._look_ahead(consumer, partition, len(messages.values), due[-1].offset + NEARBY)
        seen = self._encoders[partition.topic].encode(ahead)
        readable_at = max(last_readable(messages, chunk), last_readable(ahead, seen))
        return self._missing.first_wait(partition, due, unreadable_in(ahead, seen), readable_at)

    def _look_ahead(self, consumer: Consumer, partition: TopicPartition, count: int, until: int) -> Messages:
        """What follows the first `count` that are held, up to that offset as far as it has come."""
        for _ in range(_POLLS_AHEAD):
            held = self._held[partition]
            if held.offsets[-1] >= until or sum(map(len, filter(None, held.values[count:]))) > _MOST_BYTES_AHEAD:
                break
            if not (more := self._poll(consumer, {partition}).get(partition)):
                break
            self._held[partition] = held.followed_by(more)
        return self._held[partition].after(count).split_at(until + 1)[0]

    def _reached(self, consumer: Consumer, partition: TopicPartition) -> int:
        held = self._held.get(partition)
        return int(held.offsets[0]) if held else consumer.positions[partition]

    def _poll(
        self, consumer: Consumer, partitions: set[TopicPartition], *, block: bool = True
    ) -> dict[TopicPartition, Messages]:
        try:
            return {p: messages for p, messages in consumer.poll(partitions, block=block).items() if messages.values}
        except (errors.LogTruncationError, errors.OffsetOutOfRangeError) as error:
            # The next survey finds what is gone, if anything is: this broker may just be behind with the news.
            raise Unsettled(f"A Kafka broker does not hold the offset that comes next ({error})") from None
        except errors.AuthorizationError as error:
            raise Failure(f"The Kafka user may not read the topic. Grant it in the cluster's ACLs ({error})") from None
        except errors.KafkaError as error:
            raise broker_down(self._kafka, error) from None


class _Workers:
    """A process for each fetcher. Each has one request at a time, which keeps order and bounds memory."""

    def __init__(self, fetchers: list[_Fetcher]) -> None:
        self._partitions = {
            WorkerProcess(partial(fetcher.fetch, block=True)): fetcher.starts.keys() for fetcher in fetchers
        }
        self._busy: dict[WorkerProcess[Mapping[TopicPartition, Want], list[Delivery]], Future[list[Delivery]]] = {}

    def fetch(self, wants: Mapping[TopicPartition, Want], *, block: bool) -> list[Delivery]:
        for worker, partitions in self._partitions.items():
            if worker not in self._busy and (share := {p: wants[p] for p in partitions if p in wants}):
                self._busy[worker] = worker.submit(share)
        if block:
            wait(self._busy.values(), _FETCH_SECONDS, FIRST_COMPLETED)
        done = [worker for worker, request in self._busy.items() if request.done()]
        return [delivery for worker in done for delivery in self._busy.pop(worker).result()]

    def close(self) -> None:
        for worker in self._partitions:
            worker.close()
