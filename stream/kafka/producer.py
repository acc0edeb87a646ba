"""Sends events to the topic."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Self

import msgspec
from kafka import KafkaProducer, errors

from onnstream.model.errors import Failure
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.connection import broker_down, connect
from onnstream.stream.kafka.settings import KafkaSettings
from onnstream.stream.rejections import Rejections

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10  # between log lines; the client gives a message up after two minutes
_MOST_UNCONFIRMED = 5000  # the client's own buffer has no bound


def open_producer(kafka: KafkaSettings, topic: str, make_client: Callable[..., KafkaProducer]) -> KafkaProducer:
    """Creates the topic if it is missing."""
    with closing(Cluster(kafka)) as cluster:
        if cluster.ensure_topic(topic):
            log.info('Created the topic "%s"', topic)
    return connect(partial(make_client, linger_ms=20, batch_size=1 << 17, metrics_enabled=False), kafka)


def close_producer(client: KafkaProducer) -> None:
    """Gives up on whatever is unconfirmed."""
    try:
        client.close(timeout=1)
    except errors.KafkaTimeoutError:  # it is then still open, and its thread would go on sending
        client._closed = True
        client._sender.force_close()


def send_failure(kafka: KafkaSettings, topic: str, error: Exception) -> Failure:
    if isinstance(error, errors.RetriableError):
        return broker_down(kafka, error)
    return Failure(f'Kafka refused a message for "{topic}" ({error}). Check the topic\'s settings and ACLs')


class EventProducer:
    """One event a message, in order. Leaving the `with` block waits until the broker has them all."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self.offered = 0
        self.sent = 0  # confirmed by the broker; after a flush, the others were too large
        self._rejections = Rejections()
        self._kafka = kafka
        make_client = partial(KafkaProducer, enable_idempotence=True, max_request_size=1 << 20)
        self._client = open_producer(kafka, kafka.topic, make_client)
        self._unconfirmed: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.flush()
        finally:
            close_producer(self._client)

    def send(self, events: Iterable[Mapping[str, Any]], *, seconds_ago: float = 0) -> None:
        """`seconds_ago` dates the messages' Kafka timestamps back."""
        for event in events:
            self.offered += 1
            message, stamp = msgspec.json.encode(event), int(1000 * (time.time() - seconds_ago))
            try:
                self._unconfirmed.append(self._client.send(self._kafka.topic, message, timestamp_ms=stamp))
            except errors.MessageSizeTooLargeError:
                self._rejections.add("too_large", f"event {self.offered}", "a message holds at most 1 MiB")
            except errors.KafkaError as error:
                raise send_failure(self._kafka, self._kafka.topic, error) from None
            if len(self._unconfirmed) >= _MOST_UNCONFIRMED:
                self.flush()

    def flush(self) -> None:
        while not self._drained():
            log.warning("Waiting for the Kafka broker at %s to take the events", self._kafka.bootstrap_servers)
        receipts, self._unconfirmed = self._unconfirmed, []
        try:
            for receipt in receipts:
                receipt.get()
                self.sent += 1
        except errors.KafkaError as error:
            raise Failure(
                f"After {self.sent:,} events: {send_failure(self._kafka, self._kafka.topic, error)}"
            ) from None

    def _drained(self) -> bool:
        try:
            self._client.flush(_PATIENCE_SECONDS)
        except errors.KafkaTimeoutError:
            return False
        return True
