"""Reads assigned partitions, a poll at a time.

kafka-python builds two objects for each record, which takes longer than encoding the event. So it is made to hand
over whole record batches, and a compiled loop finds the values in them. It keeps the positions, and wherever a fetch
is compressed, transactional or damaged, it opens the batches. The hooks are private, so pyproject.toml holds its
version.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from kafka import KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch
from kafka.record.util import calc_crc32c
from kafka.structs import OffsetAndMetadata

from onnstream.model.errors import Failure
from onnstream.stream.kafka.connection import connect
from onnstream.stream.kafka.records import Messages, RecordBatch, unpack
from onnstream.stream.kafka.settings import KafkaSettings

_POLL_MS = 100
_LEAST_FETCHED, _MOST_FETCHED, _FETCHED_IN_ALL = 1 << 20, 4 << 20, 12 << 20  # bytes: of a partition, and of all
_HEADER = DefaultRecordBatch.HEADER_STRUCT
_NOT_PLAIN = DefaultRecordBatch.CODEC_MASK | DefaultRecordBatch.TRANSACTIONAL_MASK | DefaultRecordBatch.CONTROL_MASK


class Cursor(NamedTuple):
    """With its epoch, a leader refuses the offset unless its log up to there is the one that was read."""

    offset: int
    epoch: int = -1  # of the leader that wrote the log just before that offset, where known


class Consumer:
    def __init__(self, kafka: KafkaSettings, starts: Mapping[TopicPartition, Cursor]) -> None:
        make_client = partial(
            KafkaConsumer,
            enable_auto_commit=False,
            allow_auto_create_topics=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=10,  # an idle partition's fetch holds up the others on its broker
            enable_incremental_fetch_sessions=False,  # the partitions wanted change with every poll
            retry_backoff_ms=20,  # a poll sleeps this long while it has no leader to fetch from, as at the start
            max_partition_fetch_bytes=_LEAST_FETCHED,
            metrics_enabled=False,
        )
        self._client = connect(make_client, kafka)
        self._client._fetcher.PartitionRecords = self._open_fetched
        self._client.assign(list(starts))
        for partition, (offset, epoch) in starts.items():  # the public `seek` takes no epoch
            self._client._subscription.seek(partition, OffsetAndMetadata(offset, "", epoch))
        # Offsets have gaps, so a position may lie past the last message returned.
        self.positions = {partition: start.offset for partition, start in starts.items()}
        # For each epoch, the offset that its leader is seen to have written up to.
        self.epochs: dict[TopicPartition, dict[int, int]] = {partition: {} for partition in starts}
        self._most_unpacked = 0  # bytes of one partition in one poll

    def poll(self, partitions: Collection[TopicPartition], *, block: bool = True) -> dict[TopicPartition, Messages]:
        self._client.pause(*(self.positions.keys() - partitions))
        self._client.resume(*partitions)
        polled = self._client.poll(_POLL_MS if block else 0)
        found = {}
        for partition, records in polled.items():
            messages = unpack(batches := [batch for record in records for batch in record.value])
            self._most_unpacked = max(self._most_unpacked, sum(len(batch.body) for batch in batches))
            found[partition] = messages.split_at(self.positions[partition])[1]  # a batch may begin before the position
        for partition in partitions:
            self.positions[partition] = self._client._subscription.position(partition).offset
        return found

    def enlarge_fetches(self) -> None:
        """A fetch costs as much as encoding a thousand events. A compressed one brings enough as it is."""
        if self._most_unpacked < 2 * _LEAST_FETCHED:
            share = max(_FETCHED_IN_ALL // len(self.positions), _LEAST_FETCHED)
            self._client._fetcher.config["max_partition_fetch_bytes"] = min(share, _MOST_FETCHED)

    def skip_to(self, partition: TopicPartition, offset: int) -> None:
        self._client.seek(partition, offset)
        self.positions[partition] = offset

    def close(self) -> None:
        self._client.close()

    def _open_fetched(self, offset: int, partition: TopicPartition, records: MemoryRecords, **options: Any) -> Any:
        fetched = _WholeBatches(offset, partition, _BatchesOf(records, self.epochs[partition]), **options)
        # Otherwise a fetch that brings nothing would make the client forget the epoch.
        fetched.leader_epoch = self._client._subscription.position(partition).leader_epoch
        return fetched


class _WholeBatch(DefaultRecordBatch):
    """Passes for a batch of one record, whose value is a list of just that batch."""

    __slots__ = ()

    def __iter__(self) -> Iterator[DefaultRecord]:
        self._maybe_uncompress()
        header = self.records_count, self.base_offset, self.first_timestamp, self.max_timestamp, self.timestamp_type
        batch = RecordBatch(memoryview(self._buffer)[self._pos :], *header)
        yield DefaultRecord(self.size_in_bytes, self.last_offset, self.max_timestamp, 0, None, [batch], [])


class _PlainFetch(NamedTuple):
    """Passes for one record."""

    value: list[RecordBatch]
    offset: int  # the last
    epoch: int  # of the last batch
    epochs: dict[int, int]  # as the consumer has them


def _as_plain(fetched: memoryview) -> _PlainFetch | None:
    """Its whole batches, if all are sound, uncompressed and outside any transaction. It copies nothing."""
    batches, epochs, at = [], {}, 0
    while at + _HEADER.size <= len(fetched):
        base, size, epoch, magic, crc, kind, last, first_ms, last_ms, _, _, _, count = _HEADER.unpack_from(fetched, at)
        body, end = at + _HEADER.size, at + DefaultRecordBatch.AFTER_LEN_OFFSET + size
        if end > len(fetched):  # a fetch may end in the middle of a batch
            break
        checked = fetched[at + DefaultRecordBatch.ATTRIBUTES_OFFSET : end]
        if magic != 2 or kind & _NOT_PLAIN or end < body or calc_crc32c(checked) != crc:
            return None
        is_stamped = kind & DefaultRecordBatch.TIMESTAMP_TYPE_MASK
        batches.append(RecordBatch(fetched[body:end], count, base, first_ms, last_ms, is_stamped))
        at, offset, last_epoch = end, base + last, epoch
        if epoch >= 0:
            epochs[epoch] = offset + 1
    return _PlainFetch(batches, offset, last_epoch, epochs) if batches else None


class _WholeBatches(Fetcher.PartitionRecords):
    def _unpack_records(self, partition: TopicPartition, batches: "_BatchesOf", *deserializers: Any) -> Iterator[Any]:
        if not (plain := _as_plain(memoryview(batches.records._buffer))):
            yield from super()._unpack_records(partition, batches, *deserializers)
            return
        batches.epochs.update(plain.epochs)
        self.leader_epoch, self.next_fetch_offset = plain.epoch, plain.offset + 1
        self.bytes_read = batches.records.size_in_bytes()
        yield plain
        self.drain()

    def _contains_abort_marker(self, batch: DefaultRecordBatch) -> bool:
        """Compaction can leave a control batch with no marker in it, at which the client would raise."""
        return batch.records_count > 0 and super()._contains_abort_marker(batch)


class _BatchesOf(NamedTuple):
    records: MemoryRecords
    epochs: dict[int, int]

    def next_batch(self) -> DefaultRecordBatch | None:
        batch = self.records.next_batch()
        if batch is None:
            return None
        if batch.magic < 2:
            raise Failure("The topic holds messages in the format from before Kafka 0.11. Set [kafka] start past them")
        if batch.leader_epoch >= 0:
            self.epochs[batch.leader_epoch] = batch.next_offset
        if not batch.is_control_batch:
            batch.__class__ = _WholeBatch
        return batch
