"""Copies rejected messages to the dead-letter topic."""

from typing import Any, NamedTuple

from kafka import KafkaProducer, TopicPartition, errors

from onnstream.stream.kafka.chunks import Rejected
from onnstream.stream.kafka.producer import close_producer, open_producer, send_failure
from onnstream.stream.kafka.settings import KafkaSettings

_DETAIL_CHARACTERS = 200
_CONFIRM_SECONDS = 10
_LARGEST_BYTES = 1 << 30  # leaves it to the topic to say what is too large


class _Letter(NamedTuple):
    origin: TopicPartition
    rejected: Rejected


class DeadLetters:
    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self._kafka, self._topic = kafka, topic
        self._client: KafkaProducer | None = None
        self._unsent: list[_Letter] = []

    def __len__(self) -> int:
        return len(self._unsent)

    def add(self, origin: TopicPartition, rejected: Rejected) -> None:
        self._unsent.append(_Letter(origin, rejected))

    def flush(self) -> None:
        """Returns when the broker has every letter. After BrokerDown, the next call sends them all again."""
        if self._client is None:
            self._client = open_producer(self._kafka, self._topic, idempotent=False, largest_bytes=_LARGEST_BYTES)
        try:
            too_large = self._send(self._client, self._unsent, whole=True)
            self._send(self._client, too_large, whole=False)
        except errors.KafkaError as error:
            self.close()
            raise send_failure(self._kafka, self._topic, error) from None
        self._unsent = []

    def close(self) -> None:
        if self._client:
            close_producer(self._client)
            self._client = None

    def _send(self, client: KafkaProducer, letters: list[_Letter], *, whole: bool) -> list[_Letter]:
        """Gives back those that were too large."""
        receipts = [self._post(client, letter, whole) for letter in letters]
        too_large = []
        for letter, receipt in zip(letters, receipts, strict=True):
            try:
                receipt.get(_CONFIRM_SECONDS)
            except (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError):
                if not whole:
                    raise
                too_large.append(letter)
        return too_large

    def _post(self, client: KafkaProducer, letter: _Letter, whole: bool) -> Any:
        (topic, partition), (place, cause, detail, _, message, _) = letter
        headers = {"reason": cause.reason, "topic": topic, "partition": partition, "offset": place.offset}
        headers |= {"item": place.item, "detail": detail[:_DETAIL_CHARACTERS]}
        if not whole:
            headers["omitted_bytes"] = len(message or b"")
        return client.send(
            self._topic,
            message if whole else None,
            key=f"{topic}/{partition}/{place.offset}".encode(),  # the same for a letter sent again after a crash
            headers=[(name, str(value).encode(errors="backslashreplace")) for name, value in headers.items()],
        )
