"""Quick looks at the broker and a topic, for `check`, `init` and `accept`. A failure says what to mend."""

import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from kafka import TopicPartition, errors

from onnstream.model.errors import Failure
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.consumer import Consumer, Cursor
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.survey import OffsetSpan, Survey

_SAMPLE_SECONDS = 30


def reach_broker(kafka: KafkaSettings) -> str:
    with closing(Cluster(kafka)) as cluster:
        return f"{kafka.bootstrap_servers} answers over {kafka.security_protocol}; topics: {len(cluster.topic_names())}"


def find_topic(kafka: KafkaSettings, topic: str) -> str:
    spans = _spans(kafka, topic).values()
    return f'"{topic}" exists; partitions: {len(spans)}; messages: {sum(s.end - s.first for s in spans):,}'


def gap_after(kafka: KafkaSettings, position: Mapping[str, Any]) -> str | None:
    """Why the topics may not have all that came after a checkpoint's position, if so."""
    if not (topics := position.get("topics")):
        return "the last checkpoint before them has no place on a topic"
    try:
        with closing(Cluster(kafka)) as cluster:
            extents = Survey(cluster).extents(list(topics))
    except Failure as trouble:
        return str(trouble)
    for name, saved in topics.items():
        places = zip(saved["partitions"], extents[name].spans.values(), strict=False)
        if saved["id"] != extents[name].id or any(offset < span.first for (offset, *_), span in places):
            return f'"{name}" no longer reaches back to the last checkpoint before them'
    return None


def sample_messages(kafka: KafkaSettings, topic: str, count: int) -> list[bytes | None]:
    return stamped_messages(kafka, topic, count)[0]


def stamped_messages(kafka: KafkaSettings, topic: str, count: int) -> tuple[list[bytes | None], np.ndarray]:
    """Up to `count` of the latest messages, taken evenly from the partitions, oldest first, and their timestamps."""
    spans = {TopicPartition(topic, n): span for n, span in _spans(kafka, topic).items() if span.first < span.end}
    if not spans:
        return [], np.empty(0)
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
    found = sorted(found, key=lambda message: message[0])[-count:]
    return [value for _, value in found], np.array([stamp for stamp, _ in found])


def _spans(kafka: KafkaSettings, topic: str) -> dict[int, OffsetSpan]:
    with closing(Cluster(kafka)) as cluster:
        return Survey(cluster).extents([topic])[topic].spans
