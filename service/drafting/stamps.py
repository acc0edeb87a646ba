"""Kafka's timestamps on a topic's latest messages, and what they tell of labels that are joined upstream."""

import math
import time
from contextlib import closing

import numpy as np
from kafka import TopicPartition, errors

from onnstream.model.errors import Failure
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.consumer import Consumer, Cursor
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.kafka.survey import Survey

_SAMPLE_SECONDS = 30
_FEWEST_EVENTS = 20
_USUAL_LAG, _REPLAY_LAG = 60, 86_400  # seconds


def stamped_messages(kafka: KafkaSettings, topic: str, count: int) -> tuple[list[bytes | None], np.ndarray]:
    """Up to `count` of the latest messages, taken evenly from the partitions, oldest first, and their timestamps."""
    with closing(Cluster(kafka)) as cluster:
        every = Survey(cluster).extents([topic])[topic].spans
    if not (spans := {TopicPartition(topic, n): span for n, span in every.items() if span.first < span.end}):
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


def upstream_wait(times: np.ndarray, stamps: np.ndarray, allowed_for: float, delay: float) -> int | None:
    """The seconds from events' own times to their messages', if those are far more than is `allowed_for`.

    `delay` is the whole delay of history. A replayed log is late by days, or by ever less as it catches up.
    """
    lags = (stamps - times)[np.isfinite(stamps - times)]
    if len(lags) < _FEWEST_EVENTS or not (times[np.isfinite(times)] % 3600).any():
        return None
    shortest, longest = np.quantile(lags, [0.25, 0.9])  # a join may send its clicks at once
    is_late = shortest - allowed_for > max(_USUAL_LAG, delay / 4)
    return 10 * math.ceil(round(longest) / 10) if is_late and longest <= min(2 * shortest, _REPLAY_LAG) else None
