"""Fetches and encodes what the partitions' queues ask for, in this process or in worker processes."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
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
from onnstream.stream.spawning import restore_environment, spawning

_FETCH_SECONDS = 0.25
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

    def fetch(self, wants: Mapping[TopicPartition, Want], *, block: bool) -> list[Delivery]:
        if not block:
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

    def _encode_held(self, consumer: Consumer, partition: TopicPartition, end: int) -> tuple[Chunk, Wait | None]:
        """Up to the end, or to a message whose schema has to be waited for."""
        encoder, held = self._encoders[partition.topic], self._held[partition]
        if partition in self._waiting:
            end = min(end, int(held.offsets[0]) + 1)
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

    def _poll(self, consumer: Consumer, partitions: set[TopicPartition]) -> dict[TopicPartition, Messages]:
        try:
            return {p: messages for p, messages in consumer.poll(partitions).items() if messages.values}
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
        self._partitions = {_worker_for(fetcher): fetcher.starts.keys() for fetcher in fetchers}
        self._busy: dict[ProcessPoolExecutor, Future[list[Delivery]]] = {}

    def fetch(self, wants: Mapping[TopicPartition, Want], *, block: bool) -> list[Delivery]:
        try:
            for worker, partitions in self._partitions.items():
                if worker not in self._busy and (share := {p: wants[p] for p in partitions if p in wants}):
                    self._busy[worker] = worker.submit(_fetch_in_worker, share)
            if block:
                wait(self._busy.values(), _FETCH_SECONDS, FIRST_COMPLETED)
            done = [worker for worker, request in self._busy.items() if request.done()]
            return [delivery for worker in done for delivery in self._busy.pop(worker).result()]
        except BrokenProcessPool:
            raise Failure("A Kafka worker process died. If memory ran out, lower [kafka] workers") from None

    def close(self) -> None:
        for worker in self._partitions:
            worker.shutdown()


def _worker_for(fetcher: _Fetcher) -> ProcessPoolExecutor:
    """The fetcher has a pipe of its own. multiprocessing would wait for ever to send so much to a process that died."""
    spawn = multiprocessing.get_context("spawn")
    receiving, sending = spawn.Pipe(duplex=False)
    with receiving, spawning():
        worker = ProcessPoolExecutor(1, spawn, _start_worker, (receiving,))
        worker.submit(int)  # the first request starts the process
    with sending, suppress(BrokenPipeError):  # the first fetch reports it
        sending.send(fetcher)
    return worker


_worker_fetcher: _Fetcher


def _start_worker(receiving: Connection) -> None:
    global _worker_fetcher
    restore_environment()
    logging.getLogger("kafka").setLevel(logging.CRITICAL)  # the learner reports outages
    # A signal to the whole process group is for the learner, which stops its workers when it has finished.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with receiving:
        _worker_fetcher = receiving.recv()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _fetch_in_worker(wants: Mapping[TopicPartition, Want]) -> list[Delivery]:
    return _worker_fetcher.fetch(wants, block=True)
