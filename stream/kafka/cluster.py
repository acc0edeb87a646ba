"""Questions to the cluster about topics and offsets."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from kafka import KafkaAdminClient, TopicPartition, errors
from kafka.admin import OffsetSpec
from kafka.structs import OffsetAndMetadata

from model.errors import Failure
from stream.kafka.connection import broker_down, connect
from stream.kafka.settings import KafkaSettings

_REQUEST_SECONDS = 10
_DENIED = "The Kafka user may not {}. Grant it in the cluster's ACLs ({})"


class MissingTopic(Failure):
    pass


class OffsetSpan(NamedTuple):
    """The offsets of a partition that can be read now. `end` stops short of open transactions."""

    first: int
    end: int


class TopicExtent(NamedTuple):
    id: str | None  # changes when the topic is recreated; None before Kafka 2.8
    spans: dict[int, OffsetSpan]  # by partition


class Cluster:
    """Connects when first asked, and again after an outage. Raises BrokerDown during one."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self._kafka = kafka
        self._client: KafkaAdminClient | None = None

    def topic_names(self) -> list[str]:
        with self._admin() as admin:
            return sorted(name for name in admin.list_topics() if not name.startswith("__"))

    def extents(self, topics: Iterable[str]) -> dict[str, TopicExtent]:
        with self._admin() as admin:
            described = admin.describe_topics(list(topics))
            for topic in described:
                if (error := errors.for_code(topic["error_code"])) is errors.UnknownTopicOrPartitionError:
                    raise self._missing(topic["name"])
                if error is not errors.NoError:
                    raise error(topic["name"])
        partitions = [TopicPartition(t["name"], p["partition_index"]) for t in described for p in t["partitions"]]
        firsts, ends = self._offsets(partitions, OffsetSpec.EARLIEST), self._offsets(partitions, OffsetSpec.LATEST)
        extents = {topic["name"]: TopicExtent(topic.get("topic_id"), {}) for topic in described}
        for partition in sorted(partitions):
            extents[partition.topic].spans[partition.partition] = OffsetSpan(firsts[partition], ends[partition])
        return extents

    def offsets_at(self, topic: str, spans: Mapping[int, OffsetSpan], seconds: float) -> dict[int, int]:
        """In each partition, the first offset whose Kafka timestamp is at or after this time, or the end."""
        found = self._offsets([TopicPartition(topic, number) for number in spans], max(0, int(1000 * seconds)))
        ends = {number: span.end for number, span in spans.items()}
        return ends | {p.partition: offset for p, offset in found.items() if 0 <= offset < ends[p.partition]}

    def ensure_topic(self, topic: str) -> bool:
        """Creates a missing topic with the broker's defaults, and says whether it did."""
        if topic in self.topic_names():
            return False
        with self._admin() as admin, suppress(errors.TopicAlreadyExistsError):
            try:
                admin.create_topics({topic: {}}, wait_for_metadata=True)
            except errors.AuthorizationError as error:
                raise Failure(_DENIED.format(f'see or create the topic "{topic}"', type(error).__name__)) from None
        return True

    def commit(self, offsets: Mapping[TopicPartition, int]) -> bool:
        """Says whether the group took them. A broker's first group needs a moment to get a coordinator."""
        marks = {partition: OffsetAndMetadata(offset, "", -1) for partition, offset in offsets.items()}
        with self._admin() as admin:
            try:
                outcomes = admin.alter_group_offsets(self._kafka.group_id, marks)
            except errors.BrokerResponseError:
                return False
        return all(outcome is errors.NoError for outcome in outcomes.values())

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    def _offsets(self, partitions: list[TopicPartition], place: int) -> dict[TopicPartition, int]:
        with self._admin() as admin:
            found = admin.list_partition_offsets(dict.fromkeys(partitions, place), isolation_level="read_committed")
        return {partition: answer.offset for partition, answer in found.items()}

    def _missing(self, topic: str) -> MissingTopic:
        nearest = difflib.get_close_matches(topic, self.topic_names(), n=1)
        advice = f'Did you mean "{nearest[0]}"?' if nearest else "Create it, or fill it with `onnstream produce FILE`."
        return MissingTopic(f'The topic "{topic}" does not exist on {self._kafka.bootstrap_servers}. {advice}')

    @contextmanager
    def _admin(self) -> Iterator[KafkaAdminClient]:
        if not self._client:
            self._client = connect(partial(KafkaAdminClient, request_timeout_ms=1000 * _REQUEST_SECONDS), self._kafka)
        try:
            yield self._client
        except errors.AuthorizationError as error:
            raise Failure(_DENIED.format("describe and read its topics", error)) from None
        except errors.KafkaError as error:
            self.close()
            raise broker_down(self._kafka, error) from None
