"""Copies rejected messages to the dead-letter topic. No fault of that topic alone holds up learning."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from kafka import KafkaProducer, TopicPartition, errors
from kafka.protocol.metadata import MetadataRequest

from onnstream.model.errors import Failure
from onnstream.stream.kafka.chunks import Rejected
from onnstream.stream.kafka.cluster import Cluster
from onnstream.stream.kafka.connection import BrokerDown
from onnstream.stream.kafka.producer import close_producer, open_producer
from onnstream.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_DETAIL_CHARACTERS = 200
_CONFIRM_SECONDS = 10
_LARGEST_BYTES = 99 << 20  # a broker hangs up on a request of 100 MiB. Below that, the topic says what is too large
_RESENDS = 10  # few, so that a lasting refusal comes with its cause, and not as a timeout
_MOST_HELD, _MOST_HELD_BYTES = 10_000, 16 << 20
_PAUSE_SECONDS = 10  # between tries of a topic that fails
_LAST_TRY_SECONDS = 3
_SECONDS_BETWEEN_WARNINGS = 300


class _Letter(NamedTuple):
    origin: TopicPartition
    rejected: Rejected

    @property
    def size(self) -> int:
        return len(self.rejected.message or b"")


class _Outcome(NamedTuple):
    unsent: list[_Letter]
    fault: str | None = None
    may_be_outage: bool = False


class DeadLetters:
    """While the topic fails, the newest letters are held, and a thread tries them again."""

    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self.fault: str | None = None  # why the topic takes no letters just now
        self._kafka, self._topic = kafka, topic
        self._sender = _LetterSender(kafka, topic)
        self._unsent: deque[_Letter] = deque()
        self._unsent_bytes = self._dropped = self._retried = 0
        self._retry: Future[_Outcome] | None = None
        self._next_try, self._warned_at = 0.0, -math.inf

    def __len__(self) -> int:
        """The letters that a checkpoint must wait for."""
        return 0 if self.fault else len(self._unsent)

    def add(self, origin: TopicPartition, rejected: Rejected) -> None:
        self._hold([_Letter(origin, rejected)])

    def flush(self) -> None:
        """Returns when the broker has every letter, or the topic is at fault. Raises BrokerDown in an outage."""
        if self._retry and self._retry.done():
            self._finish_retry(self._retry.result())
        if not self.fault:
            outcome = self._sender.send(self._take())
            self._hold(outcome.unsent)
            if outcome.may_be_outage:
                with closing(Cluster(self._kafka)) as cluster:
                    cluster.ask_all(partial(MetadataRequest, topics=[]))
            self._note(outcome.fault)
        elif not self._retry and time.monotonic() >= self._next_try:
            self._start_retry()

    def close(self) -> None:
        self._sender.close()
        lacking = self._dropped  # with no fault, no checkpoint has passed the unsent ones
        if self.fault:
            self._wait_for_retry()
            if self._unsent and not self._retry:
                self._start_retry()
                self._wait_for_retry()
            lacking = self._dropped + self._retried + len(self._unsent)
        if lacking:
            log.warning(
                'The dead-letter topic "%s" lacks %d letters. `onnstream rejected show` reads their messages',
                self._topic,
                lacking,
            )

    def _take(self) -> list[_Letter]:
        letters, self._unsent, self._unsent_bytes = list(self._unsent), deque(), 0
        return letters

    def _hold(self, letters: Iterable[_Letter]) -> None:
        for letter in letters:
            if self.fault and letter.size > _MOST_HELD_BYTES:
                self._dropped += 1
            else:
                self._unsent.append(letter)
                self._unsent_bytes += letter.size
        while self.fault and (len(self._unsent) > _MOST_HELD or self._unsent_bytes > _MOST_HELD_BYTES):
            self._unsent_bytes -= self._unsent.popleft().size
            self._dropped += 1

    def _start_retry(self) -> None:
        letters, retry = self._take(), Future[_Outcome]()
        self._retry, self._retried = retry, len(letters)

        def send() -> None:
            try:
                with closing(_LetterSender(self._kafka, self._topic)) as sender:
                    outcome = sender.send(letters)
            except Exception as error:
                retry.set_exception(error)
            else:
                retry.set_result(outcome)

        threading.Thread(target=send, name="dead-letters", daemon=True).start()  # an executor's would delay the exit

    def _wait_for_retry(self) -> None:
        if self._retry and wait([self._retry], _LAST_TRY_SECONDS).done:
            self._finish_retry(self._retry.result())

    def _finish_retry(self, outcome: _Outcome) -> None:
        self._retry, self._retried = None, 0
        self._hold([*outcome.unsent, *self._take()])
        self._note(outcome.fault)

    def _note(self, fault: str | None) -> None:
        now = time.monotonic()
        if self.fault and not fault:
            log.info('The dead-letter topic "%s" takes letters again. It lacks %d', self._topic, self._dropped)
            self._warned_at = -math.inf
        elif fault and now - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            log.warning(
                "Dead letters are not written, and learning goes on: %s (%d wait in memory, and %d were dropped)",
                fault,
                len(self._unsent),
                self._dropped,
            )
        self.fault, self._next_try = fault, now + _PAUSE_SECONDS


class _LetterSender:
    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self._kafka, self._topic = kafka, topic
        self._client: KafkaProducer | None = None

    def send(self, letters: list[_Letter]) -> _Outcome:
        """Connects if need be, even for no letters, so that a fault shows at the start."""
        try:
            client = self._client = self._client or self._open()
        except BrokerDown:
            return _Outcome(letters, f'the brokers do not get "{self._topic}" ready. Check their controller', True)
        except Failure as failure:
            return _Outcome(letters, str(failure))
        failed = self._send(client, letters, whole=True)
        too_large = [letter for letter, error in failed if _is_too_large(error)]
        failed = [each for each in failed if not _is_too_large(each[1])] + self._send(client, too_large, whole=False)
        if not failed:
            return _Outcome([])
        self.close()
        error = failed[0][1]
        advice = "its ACLs" if isinstance(error, errors.AuthorizationError) else "its settings and its brokers"
        fault = f'Kafka takes no message for "{self._topic}" ({type(error).__name__}). Check {advice}'
        return _Outcome([letter for letter, _ in failed], fault, isinstance(error, errors.RetriableError))

    def close(self) -> None:
        if self._client:
            close_producer(self._client)
            self._client = None

    def _open(self) -> KafkaProducer:
        make_client = partial(
            KafkaProducer,
            enable_idempotence=False,  # or the client would fail for good once the broker refuses a message
            max_request_size=_LARGEST_BYTES,
            max_block_ms=1000 * _CONFIRM_SECONDS,
            retries=_RESENDS,
        )
        return open_producer(self._kafka, self._topic, make_client)

    def _send(self, client: KafkaProducer, letters: list[_Letter], *, whole: bool) -> list[tuple[_Letter, Exception]]:
        """Gives back those that the broker has not confirmed."""
        failed: list[tuple[_Letter, Exception]] = []
        receipts = []
        for index, letter in enumerate(letters):
            try:
                if (receipt := self._post(client, letter, whole)).failed():
                    raise receipt.exception
                receipts.append((letter, receipt))
            except errors.KafkaError as error:
                if not _is_too_large(error):  # the topic can't be found, and each further letter would wait for it
                    failed += [(each, error) for each in letters[index:]]
                    break
                failed.append((letter, error))
        patience = _CONFIRM_SECONDS
        for letter, receipt in receipts:
            try:
                receipt.get(patience)
            except errors.KafkaError as error:
                failed.append((letter, error))
                patience = 0 if isinstance(error, errors.KafkaTimeoutError) else patience
        return failed

    def _post(self, client: KafkaProducer, letter: _Letter, whole: bool) -> Any:
        (topic, partition), rejected = letter
        place = rejected.place
        headers = {"reason": rejected.cause.reason, "topic": topic, "partition": partition, "offset": place.offset}
        headers |= {"item": place.item, "detail": rejected.detail[:_DETAIL_CHARACTERS]}
        if not whole:
            headers["omitted_bytes"] = letter.size
        own = [(name, str(value).encode(errors="backslashreplace")) for name, value in headers.items()]
        return client.send(
            self._topic,
            rejected.message if whole else None,
            key=f"{topic}/{partition}/{place.offset}".encode(),  # the same for a letter sent again after a crash
            headers=[*own, *rejected.headers],  # without the one that names its schema, nobody could decode it
        )


def _is_too_large(error: Exception) -> bool:
    return isinstance(error, errors.MessageSizeTooLargeError | errors.RecordListTooLargeError)
