"""Reads assigned partitions, a poll at a time.

kafka-python builds two objects for each record, which takes longer than encoding the event. So it is made to hand
over whole record batches, and a compiled loop finds the values in them. It still checks checksums, decompresses,
leaves out aborted transactions and keeps the positions. The hook is private, so pyproject.toml holds its version.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from kafka import KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch
from numba import njit

from model.errors import Failure
from stream.kafka.connection import connect
from stream.kafka.settings import KafkaSettings

_POLL_MS = 100


class Messages(NamedTuple):
    offsets: np.ndarray
    times: np.ndarray  # Kafka's timestamps, in seconds
    values: list[bytes | None]

    def split_at(self, offset: int) -> tuple["Messages", "Messages"]:
        cut = int(np.searchsorted(self.offsets, offset))
        return Messages(*(column[:cut] for column in self)), Messages(*(column[cut:] for column in self))  # type: ignore[arg-type]


class Consumer:
    def __init__(self, kafka: KafkaSettings, offsets: Mapping[TopicPartition, int]) -> None:
        make_client = partial(
            KafkaConsumer,
            enable_auto_commit=False,
            allow_auto_create_topics=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=10,  # an idle partition's fetch holds up the others on its broker
            enable_incremental_fetch_sessions=False,  # the partitions wanted change with every poll
            metrics_enabled=False,
        )
        self._client = connect(make_client, kafka)
        self._client._fetcher.PartitionRecords = _WholeBatches
        self._client.assign(list(offsets))
        for partition, offset in offsets.items():
            self._client.seek(partition, offset)
        self.positions = dict(offsets)  # offsets have gaps, so this may lie past the last message returned

    def poll(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, Messages]:
        self._client.pause(*(self.positions.keys() - partitions))
        self._client.resume(*partitions)
        polled = self._client.poll(_POLL_MS)
        # A batch may begin before the position.
        found = {
            partition: _unpack([record.value for record in records]).split_at(self.positions[partition])[1]
            for partition, records in polled.items()
        }
        for partition in partitions:
            self.positions[partition] = self._client.position(partition, timeout_ms=0)
        return found

    def close(self) -> None:
        self._client.close()


class _WholeBatch(DefaultRecordBatch):
    """Passes for a batch of one record, whose value is the batch itself."""

    __slots__ = ()

    def __iter__(self) -> Iterator[DefaultRecord]:
        self._maybe_uncompress()
        yield DefaultRecord(self.size_in_bytes, self.last_offset, self.max_timestamp, 0, None, self, [])

    def __len__(self) -> int:
        return self.size_in_bytes

    def body(self) -> memoryview:
        return memoryview(self._buffer)[self._pos :]


class _WholeBatches(Fetcher.PartitionRecords):
    def _unpack_records(self, partition: TopicPartition, records: MemoryRecords, *deserializers: None) -> Any:
        return super()._unpack_records(partition, _BatchesOf(records), *deserializers)


class _BatchesOf(NamedTuple):
    records: MemoryRecords

    def next_batch(self) -> DefaultRecordBatch | None:
        batch = self.records.next_batch()
        if batch is not None and batch.magic < 2:
            raise Failure("The topic holds messages in the format from before Kafka 0.11. Set [kafka] start past them")
        if batch is not None and not batch.is_control_batch:
            batch.__class__ = _WholeBatch
        return batch


def _unpack(batches: Sequence[_WholeBatch]) -> Messages:
    data = b"".join([batch.body() for batch in batches])
    headers = np.array(
        [(b.records_count, b.base_offset, b.first_timestamp, b.max_timestamp, b.timestamp_type) for b in batches]
    )
    counts = headers[:, 0]
    _, base_offsets, first_times, append_times, stamped_by_broker = np.repeat(headers, counts, axis=0).T
    time_deltas, offset_deltas, starts, sizes = _find_values(np.frombuffer(data, np.uint8), counts.sum())
    milliseconds = np.where(stamped_by_broker, append_times, first_times + time_deltas)
    spans = zip(starts.tolist(), sizes.tolist(), strict=True)
    values = [data[start : start + size] if size >= 0 else None for start, size in spans]
    return Messages(base_offsets + offset_deltas, milliseconds / 1000, values)


@njit(cache=True, nogil=True, boundscheck=True)
def _find_values(data: np.ndarray, count: int) -> np.ndarray:
    """Walks records in Kafka's format 2: length, attributes, time delta, offset delta, key, value, headers."""
    found = np.empty((4, count), np.int64)
    place = 0
    for record in range(count):
        length, place = _varint(data, place)
        following = place + length
        found[0, record], place = _varint(data, place + 1)
        found[1, record], place = _varint(data, place)
        key_size, place = _varint(data, place)
        found[3, record], found[2, record] = _varint(data, place + max(key_size, 0))
        place = following
    return found


@njit(boundscheck=True)
def _varint(data: np.ndarray, place: int) -> tuple[int, int]:
    """A zigzag integer, and the place after it."""
    value = shift = 0
    while True:
        byte = int(data[place])
        value |= (byte & 0x7F) << shift
        place, shift = place + 1, shift + 7
        if byte < 0x80:
            return (value >> 1) ^ -(value & 1), place
