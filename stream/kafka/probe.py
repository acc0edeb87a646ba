"""Quick looks at the broker and a topic, for `check` and `init`. Each raises Failure with what to mend."""

import time
from contextlib import closing

from kafka import TopicPartition, errors

from model.errors import Failure
from stream.kafka.cluster import Cluster
from stream.kafka.consumer import Consumer, Cursor
from stream.kafka.settings import KafkaSettings
from stream.kafka.survey import OffsetSpan, Survey

_SAMPLE_SECONDS = 30


def reach_broker(kafka: KafkaSettings) -> str:
    with closing(Cluster(kafka)) as cluster:
        return f"{kafka.bootstrap_servers} answers over {kafka.security_protocol}; topics: {len(cluster.topic_names())}"


def find_topic(kafka: KafkaSettings, topic: str) -> str:
    spans = _spans(kafka, topic).values()
    return f'"{topic}" exists; partitions: {len(spans)}; messages: {sum(s.end - s.first for s in spans):,}'


def sample_messages(kafka: KafkaSettings, topic: str, count: int) -> list[bytes | None]:
    """Up to `count` of the latest messages, taken evenly from the partitions that have any, oldest first."""
    spans = {TopicPartition(topic, n): span for n, span in _spans(kafka, topic).items() if span.first < span.end}
    if not spans:
        return []
    share = -(-count // len(spans))
    starts = {partition: Cursor(max(span.first, span.end - share)) for partition, span in spans.items()}
    deadline = time.monotonic() + _SAMPLE_SECONDS
    found: list[tuple[float, bytes | None]] = []
    with closing(Consumer(kafka, starts)) as consumer:
        while time.monotonic() < deadline and (unread := {p for p in spans if consumer.positions[p] < spans[p].end}):
            try:
                polled = consumer.poll(unread)
            except errors.KafkaError as error:
                raise Failure(f'Cannot read the topic "{topic}" ({error}). Check the Kafka user\'s ACLs') from None
            for messages in polled.values():
                found += zip(messages.times.tolist(), messages.values, strict=True)
    return [value for _, value in sorted(found, key=lambda message: message[0])[-count:]]


def _spans(kafka: KafkaSettings, topic: str) -> dict[int, OffsetSpan]:
    with closing(Cluster(kafka)) as cluster:
        return Survey(cluster).extents([topic])[topic].spans
