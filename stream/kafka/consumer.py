"""Reads assigned partitions, a poll at a time.

kafka-python builds two objects for each record, which takes longer than encoding the event. So it is made to hand
over whole record batches, and a compiled loop finds the values in them. It still checks checksums, decompresses,
leaves out aborted transactions and keeps the positions. The hooks are private, so pyproject.toml holds its version.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from kafka import KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch
from kafka.structs import OffsetAndMetadata

from onnstream.model.errors import Failure
from onnstream.stream.kafka.connection import connect
from onnstream.stream.kafka.records import Messages, unpack
from onnstream.stream.kafka.settings import KafkaSettings

_POLL_MS = 100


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

    def poll(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, Messages]:
        self._client.pause(*(self.positions.keys() - partitions))
        self._client.resume(*partitions)
        polled = self._client.poll(_POLL_MS)
        # A batch may begin before the position.
        found = {
            partition: unpack([record.value for record in records]).split_at(self.positions[partition])[1]
            for partition, records in polled.items()
        }
        for partition in partitions:
            self.positions[partition] = self._client._subscription.position(partition).offset
        return found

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
